// A strict stand-in for the CUDA driver and NCCL, in one library that answers to both names.
// It copies bytes but computes nothing. Every misuse is a line on standard error.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GPUS = 4, STREAMS = 128, GPU_BYTES = 1 << 30 };
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600 };

// record.c: the lock, the count of calls, the planted failure and the complaints.

int lock(void);
void unlock(int *held);
void wait_for_change(void);
// Lets other threads in for a millisecond.
void pause_briefly(void);
void announce_change(void);
// Counts a call, and gives the status that it is to fail with, if any.
int begin(const char *function);
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
void plant(const char *function, int nth, int status, int times);
int failures_given(void);
void print_calls(FILE *out);

#define LOCKED __attribute__((cleanup(unlock))) int held = lock()
#define TRY(step)                  \
  do {                             \
    int failure = (step);          \
    if (failure) return failure;   \
  } while (0)
#define CALL LOCKED; TRY(begin(__func__))
// A release takes effect even when it reports a failure, since its caller can do no more.
#define RELEASE LOCKED; const int planted = begin(__func__)
#define REQUIRE(holds, ...)        \
  do {                             \
    if (!(holds)) {                \
      complain(__VA_ARGS__);       \
      return INVALID_VALUE;        \
    }                              \
  } while (0)
// Whether `handle` is one of the first `count` elements of `table`.
#define IS_IN(handle, table, count) ((uintptr_t)(handle) - (uintptr_t)(table) < (count) * sizeof *(table))

// What has been made and not yet released.
typedef struct {
  int allocations, pinned, pools, modules, events, streams, urgent_streams, communicators, graphs, windows, buffers;
} Live;
extern Live live;

// devices.c

typedef struct {
  int gpu;
  bool retained, created;
} Context;

extern int gpu_count, driver_version;
extern bool has_pools;
// The last is a context on GPU 0 that is not its primary one.
extern Context contexts[GPUS + 1];

Context *current_context(void);
int context_depth(void);
// What `cudaSetDevice` does: it creates the context, and puts it in place of the current one.
// Null pops the current one.
void set_context(Context *context);
bool are_linked(int gpu, int peer);

// streams.c: the order of all work, as vector clocks.

// How many operations of each stream come before some point.
typedef struct {
  uint32_t of[STREAMS];
} Clock;

typedef struct Graph Graph;

typedef struct {
  int index, gpu;
  bool live, urgent, was_captured;
  Clock clock;
  // Where its work goes while it is being captured.
  Graph *capture;
} Stream;

// What the host has waited for.
extern Clock finished;

void join(Clock *clock, const Clock *other);
bool is_within(const Clock *clock, const Clock *other);
Stream *create_stream(int gpu, bool urgent);
// Finds a live stream of the current context.
int find_capturable_stream(void *handle, Stream **stream);
// The same for a call that would break a capture, or put into it what a launch must not repeat.
int find_stream(void *handle, Stream **stream);
// Starts an operation on a stream, unless it is being captured.
void advance(Stream *stream);
// Finds a stream that may be being captured, and starts an operation on it.
int queue_on(void *handle, Stream **stream);
// The stream's latest operation does not end until `resume`.
void stall(Stream *stream);
void resume(void);
bool is_anything_stalled(void);
// Takes the work before `clock` as ended.
void finish(const Clock *clock);
// Takes all queued work as ended, but for what has stalled.
void finish_everything(void);

// graphs.c

// Part of the latest operation of a stream.
typedef int Action(Stream *stream, const void *data);

// Whether destroying a graph waits for a stalled kernel, as it does behind another thread's blocking call.
extern bool are_driver_calls_blocked;

// Does the action now, or at each launch of the graph that the stream is captured into. `comm` may be null.
int perform(Stream *stream, Action *action, const void *comm, const void *data, size_t bytes);
bool is_in_a_graph(const void *comm);
// This thread's, which must be relaxed for some calls while the program captures.
int capture_mode(void);
bool breaks_a_capture(const char *function);
// What the program does itself.
void begin_program_capture(Stream *stream);
Graph *end_program_capture(Stream *stream);
void replay_program_graph(Graph *graph, Stream *stream);
void destroy_program_graph(Graph *graph);

// kernels.c

// How many of our kernels have been launched, alone or in a graph.
extern int kernels_run;

// memory.c

typedef enum { READ, WRITE } Access;

// How many copies have had pinned memory at one end.
extern int pinned_copies;

uint64_t allocate_foreign(int gpu, bool is_managed);
// The latest operation of `stream` uses these bytes, which must be on `gpu`.
int use(Stream *stream, int gpu, uint64_t address, size_t bytes, Access access);
// The bytes behind a live address on a GPU.
char *contents_at(uint64_t address);
bool is_visible(uint64_t address, int gpu);
bool is_pinned(uint64_t address, size_t bytes);
// The memory of `ncclMemAlloc`. It cannot be freed while it has a registration.
int allocate_mapped(int gpu, size_t bytes, uint64_t *address);
int free_mapped(uint64_t address);
int add_registration(uint64_t address, size_t bytes, int gpu);
void remove_registration(uint64_t address);
bool is_mapped_by_hand(uint64_t address);
// Overwrites all physical memory that has ever been registered, as a peer's kernel that is aborted or late may.
void write_as_peer(void);

// nccl.c

// Whether ranks that this process does not hold are taken to be in other processes.
extern bool has_remote_ranks;
// Whether those ranks give an allGather what this one does.
extern bool are_peers_mirrored;
extern int nccl_version, abort_milliseconds;
// The next launch never ends, and `ncclCommGetAsyncError` gives `status` meanwhile.
void stall_next_launch(int status);
// The next launch stays inside `ncclGroupEnd` until the stalled one ends, as when the driver's queue is full.
void block_next_launch(void);
// Ends the stalled launch if another process has let its world's data flow.
void heed_peers(void);
int open_groups(void);
bool has_peer_in_process(const void *comm);
// Around the launch of a graph that has calls of `comm`.
void begin_graph_launch(const void *comm);
void end_graph_launch(void);
// Prints the fields that were set for the last communicator.
void print_config(FILE *out);
// Prints the calls launched since the last time.
void print_launches(FILE *out);

// fabric.c

// Links this process with the others that name `folder`.
void join_fabric(const char *folder);
bool is_on_fabric(void);
// From now on the kernels of `world` finish in every process, whoever has not made the call.
void let_data_flow(int world);
bool does_data_flow(int world);
// Whether an allGather moves its bytes between the processes, and so waits for them.
extern bool does_fabric_gather;
// The `nth` allGather of `world`. `all` has `size` parts of `bytes`.
void gather_on_fabric(int world, int nth, int rank, int size, const char *own, char *all, size_t bytes);
