// The one Lua function through which control.lua steers and reads the stand-in.
#define _GNU_SOURCE
#include <sys/wait.h>
#include <unistd.h>

#include "standin.h"

// These have one prototype in every Lua, so no headers are needed.
typedef struct lua_State lua_State;
const char *lua_tolstring(lua_State *lua, int index, size_t *length);
void lua_pushstring(lua_State *lua, const char *text);
void lua_pushlightuserdata(lua_State *lua, void *pointer);

enum { SECONDS_FOR_A_COPY = 30 };

static void print_state(FILE *out) {
  int created = 0;
  for (int gpu = 0; gpu < GPUS; gpu++) created |= contexts[gpu].created << gpu;
  fprintf(out, "allocations=%d pinned=%d pools=%d modules=%d events=%d streams=%d urgentStreams=%d communicators=%d ",
          live.allocations, live.pinned, live.pools, live.modules, live.events, live.streams, live.urgent_streams,
          live.communicators);
  fprintf(out, "graphs=%d windows=%d buffers=%d captureMode=%d ", live.graphs, live.windows, live.buffers,
          capture_mode());
  fprintf(out, "groups=%d failures=%d created=%d depth=%d context=%d", open_groups(), failures_given(), created,
          context_depth(), current_context() ? (int)(current_context() - contexts) : -1);
}

// The copy prints nothing. The original waits for it, and prints its wait status.
static void run_copy(FILE *out) {
  int status = -1;
  fflush(NULL);
  pid_t copy = fork();
  if (copy == 0) {
    alarm(SECONDS_FOR_A_COPY);
    return;
  }
  if (copy > 0) waitpid(copy, &status, 0);
  fprintf(out, "%d", status);
}

// Writes 4 bytes as the program's own kernel would.
static void touch(int gpu, void *handle, uint64_t address) {
  Stream *stream;
  Context *before = current_context();
  set_context(&contexts[gpu]);
  if (queue_on(handle, &stream) == SUCCESS) use(stream, gpu, address, 4, WRITE);
  set_context(before);
}

static void *obey(const char *command, FILE *out) {
  LOCKED;
  char name[64], value[64];
  int a, b, c;
  unsigned long stream, address;
  if (sscanf(command, "fail %63s %d %d %d", name, &a, &b, &c) == 4) plant(name, a, b, c);
  else if (sscanf(command, "driver %d %d", &a, &b) == 2) driver_version = a, gpu_count = b;
  else if (sscanf(command, "context %d", &a) == 1) set_context(&contexts[a]);
  else if (sscanf(command, "stall %d", &a) == 1) stall_next_launch(a);
  else if (sscanf(command, "stream %d", &a) == 1) return create_stream(a, false);
  else if (sscanf(command, "allocate %d", &a) == 1) return (void *)allocate_foreign(a, false);
  else if (sscanf(command, "manage %d", &a) == 1) return (void *)allocate_foreign(a, true);
  else if (sscanf(command, "set %63s %63s", name, value) == 2) setenv(name, value, true);
  else if (sscanf(command, "nccl %d", &a) == 1) nccl_version = a;
  else if (sscanf(command, "slow abort %d", &a) == 1) abort_milliseconds = a;
  else if (!strncmp(command, "fabric ", 7)) join_fabric(command + 7);
  else if (!strcmp(command, "block")) block_next_launch();
  else if (!strcmp(command, "block driver")) are_driver_calls_blocked = true;
  else if (!strcmp(command, "no pools")) has_pools = false;
  else if (sscanf(command, "pointer %lx", &address) == 1) return (void *)address;
  else if (sscanf(command, "touch %d %lx %lx", &a, &stream, &address) == 3) touch(a, (void *)stream, address);
  else if (sscanf(command, "begin capture %lx", &stream) == 1) begin_program_capture((Stream *)stream);
  else if (sscanf(command, "end capture %lx", &stream) == 1) return end_program_capture((Stream *)stream);
  else if (sscanf(command, "replay %lx %lx", &address, &stream) == 2)
    replay_program_graph((Graph *)address, (Stream *)stream);
  else if (sscanf(command, "destroy %lx", &address) == 1) destroy_program_graph((Graph *)address);
  else if (!strcmp(command, "remote")) has_remote_ranks = true;
  else if (!strcmp(command, "mirror")) has_remote_ranks = are_peers_mirrored = true;
  else if (!strcmp(command, "gather")) does_fabric_gather = true;
  else if (!strcmp(command, "peer writes")) write_as_peer();
  else if (!strcmp(command, "state")) print_state(out);
  else if (!strcmp(command, "totals")) fprintf(out, "kernels=%d pinnedCopies=%d", kernels_run, pinned_copies);
  else if (!strcmp(command, "calls")) print_calls(out);
  else if (!strcmp(command, "launches")) print_launches(out);
  else if (!strcmp(command, "config")) print_config(out);
  else if (!strcmp(command, "fork")) run_copy(out);
  else complain("there is no command '%s'", command);
  return NULL;
}

int standin_ask(lua_State *lua) {
  char *text;
  size_t length;
  FILE *out = open_memstream(&text, &length);
  void *pointer = obey(lua_tolstring(lua, 1, NULL), out);
  fclose(out);
  if (pointer) lua_pushlightuserdata(lua, pointer);
  else lua_pushstring(lua, text);
  free(text);
  return 1;
}
