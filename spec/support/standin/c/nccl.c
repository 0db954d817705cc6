// NCCL's communicators and groups, with the habits of NCCL 2.30 that a caller must allow for:
// - ending a group sets the current device, to GPU 0 on a thread that has none, and one that fails leaves a rank's;
// - a group is dropped only if NCCL itself refused one of its calls;
// - the communicators of a group that fails are still the caller's to abort;
// - a destroy or an abort waits until no graph has a call of the communicator.
// What would block for good is a misuse here.
#include <limits.h>
#include <sys/random.h>

#include "standin.h"

enum { COMMUNICATORS = 1024, NOTES = 1024, INVALID_ARGUMENT = 4, IN_PROGRESS = 7, NONE = -1, POLLS = 3 };
enum { UNHANDLED_CUDA_ERROR = 1, SYMMETRIC = 1, MILLISECONDS_FOR_GRAPHS = 5000 };

typedef struct {
  int world;
  char rest[124];
} UniqueId;

typedef struct {
  int world, rank, size, gpu;
  bool live, ready;
  // Whether a thread is blocked in a call on it, and whether it has a launch behind the stalled one.
  bool is_busy, is_behind_stall;
  // Whether a thread is blocked in the launch of one of its graphs, which is in the driver and not in NCCL.
  bool is_replaying;
  // The group of its last launch.
  int group;
  int gathers;
  // NCCL runs a communicator's launches in order, whatever their streams.
  Clock clock;
} Comm;

typedef struct Registration {
  struct Registration *next;
  const Comm *comm;
  uint64_t address;
  size_t bytes;
  bool is_window;
} Registration;

typedef enum { INIT, WINDOW, ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SEND, RECV } Kind;
static const char *const NAMES[] = {"Init",      "WindowRegister", "AllReduce", "Reduce", "Broadcast",
                                    "AllGather", "ReduceScatter",  "Send",      "Recv"};
static const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

// One call of an open group. `root` is the peer of a send or receive.
typedef struct {
  Kind kind;
  const void *from, *to;
  size_t count;
  int type, op, root;
  Comm *comm;
  void *stream;
} Note;

bool has_remote_ranks, are_peers_mirrored;
int nccl_version = 23007, abort_milliseconds;

static Comm comms[COMMUNICATORS];
static Registration *registrations;
static int comm_count, worlds, groups, all_depths;
static bool stalls_next, blocks_next, is_aborting;
static int stalled_world, stall_status;
static char launches[1 << 16], last_config[512];

// The group that a non-blocking communicator has yet to launch. That happens once it has been asked several times.
static struct {
  Note *notes;
  int count, polls;
} deferred;

static __thread Note *notes;
static __thread int note_count, depth, group_error;

int open_groups(void) { return all_depths; }
void stall_next_launch(int status) { stalls_next = true, stall_status = status; }
void block_next_launch(void) { blocks_next = true; }

static bool is_set(const char *variable) { return getenv(variable) && strtoll(getenv(variable), NULL, 0); }
static bool is_switched_off(const char *variable) { return getenv(variable) && !is_set(variable); }
static bool is_non_blocking(void) { return getenv("NCCL_COMM_BLOCKING") && !is_set("NCCL_COMM_BLOCKING"); }

// The stalled kernel quits, and whatever was queued behind it runs on what it left.
static void end_stall(void) {
  let_data_flow(stalled_world);
  for (Comm *comm = comms; comm < comms + comm_count; comm++) {
    if (comm->is_behind_stall) let_data_flow(comm->world);
    comm->is_behind_stall = false;
  }
  stalled_world = 0;
  resume();
}

void heed_peers(void) {
  if (!stalled_world || !does_data_flow(stalled_world)) return;
  end_stall();
  finish_everything();
}

void print_launches(FILE *out) {
  fputs(launches, out);
  launches[0] = 0;
}

static int current_gpu(void) { return current_context() ? current_context()->gpu : 0; }
static bool is_live(const Comm *comm) { return IS_IN(comm, comms, comm_count) && comm->live; }

static int spoil(int status) {
  if (depth > 0 && status) group_error = status;
  return status;
}

static int add_note(Note note) {
  REQUIRE(depth > 0, "the call is outside a group");
  REQUIRE(note_count < NOTES, "the group has more than %d calls", NOTES);
  notes[note_count++] = note;
  return SUCCESS;
}

// The call that `note` meets on `rank`, where calls of one lane meet in order. Null if there is none.
static const Note *counterpart(const Note *note, int rank) {
  Kind wanted = note->kind == SEND ? RECV : SEND;
  int place = 0;
  for (const Note *other = notes; other < note; other++)
    place += other->comm == note->comm &&
             (note->kind < SEND ? other->kind < SEND : other->kind == note->kind && other->root == note->root);
  for (const Note *other = notes; other < notes + note_count; other++) {
    bool in_lane = note->kind < SEND ? other->kind < SEND : other->kind == wanted && other->root == note->comm->rank;
    if (other->comm->world == note->comm->world && other->comm->rank == rank && in_lane && place-- == 0) return other;
  }
  return NULL;
}

static int check_met(const Note *note) {
  for (int rank = 0; rank < note->comm->size; rank++) {
    if (note->kind >= SEND && rank != note->root) continue;
    const Note *other = counterpart(note, rank);
    if (!other && has_remote_ranks && rank != note->comm->rank) continue;
    REQUIRE(other, "rank %d's %s would wait for rank %d for good", note->comm->rank, NAMES[note->kind], rank);
    bool is_alike = other->count == note->count && other->type == note->type && other->op == note->op &&
                    (note->kind >= SEND || (other->kind == note->kind && other->root == note->root));
    REQUIRE(is_alike, "ranks %d and %d make different calls", note->comm->rank, rank);
    bool shares_gpu = other->comm != note->comm && other->comm->gpu == note->comm->gpu;
    if (shares_gpu && note->kind == INIT) {
      REQUIRE(is_set("NCCL_MULTI_RANK_GPU_ENABLE"), "two ranks are on GPU %d", note->comm->gpu);
    } else if (shares_gpu && note->kind != WINDOW) {
      REQUIRE(other->stream != note->stream, "two ranks on one stream would wait for each other");
    }
  }
  return SUCCESS;
}

// Up to 2.22, NCCL's kernels use the buffers of the process's other ranks directly, where the GPUs are linked.
static int use_buffer(const Comm *comm, Stream *stream, const void *start, size_t bytes, Access access) {
  // An empty send or receive still meets its peer, at any address.
  if (bytes == 0) return SUCCESS;
  TRY(use(stream, comm->gpu, (uint64_t)start, bytes, access));
  if (nccl_version >= 22300 || is_set("NCCL_P2P_DISABLE") || is_set("NCCL_P2P_DIRECT_DISABLE")) return SUCCESS;
  for (const Comm *peer = comms; peer < comms + comm_count; peer++)
    if (peer->world == comm->world && are_linked(peer->gpu, comm->gpu))
      REQUIRE(is_visible((uint64_t)start, peer->gpu), "GPU %d's pool is closed to GPU %d", comm->gpu, peer->gpu);
  return SUCCESS;
}

// Kernels of two communicators can deadlock unless they start in one order on every GPU.
static int check_order(const Comm *comm, const Stream *stream) {
  if (is_set("NCCL_LAUNCH_ORDER_IMPLICIT") && nccl_version >= 22600) return SUCCESS;
  // Each device of a shared GPU stands for a GPU of its own.
  if (is_set("NCCL_MULTI_RANK_GPU_ENABLE")) return SUCCESS;
  for (const Comm *other = comms; other < comms + comm_count; other++)
    if (other->live && other->gpu == comm->gpu && other->group != comm->group)
      REQUIRE(is_within(&other->clock, &stream->clock), "two communicators' launches are in no order");
  return SUCCESS;
}

static void gather_from_peers(const Note *note, size_t bytes) {
  Comm *comm = note->comm;
  char *own = contents_at((uint64_t)note->from), *all = contents_at((uint64_t)note->to);
  if (does_fabric_gather) gather_on_fabric(comm->world, ++comm->gathers, comm->rank, comm->size, own, all, bytes);
  for (int rank = 0; are_peers_mirrored && rank < comm->size; rank++) memmove(all + rank * bytes, own, bytes);
}

static int run_call(Stream *stream, const void *data) {
  const Note *note = data;
  Comm *comm = note->comm;
  REQUIRE(is_live(comm), "the communicator is not live");
  join(&stream->clock, &comm->clock);
  comm->clock = stream->clock;
  comm->group = groups;
  comm->is_behind_stall = stalled_world != 0;
  TRY(check_order(comm, stream));
  size_t bytes = note->count * SIZES[note->type];
  size_t read = bytes * (note->kind == REDUCE_SCATTER ? comm->size : 1);
  size_t written = bytes * (note->kind == ALL_GATHER ? comm->size : 1);
  if (note->kind != RECV && (note->kind != BROADCAST || comm->rank == note->root))
    TRY(use_buffer(comm, stream, note->from, read, READ));
  if (note->kind != SEND && (note->kind != REDUCE || comm->rank == note->root))
    TRY(use_buffer(comm, stream, note->to, written, WRITE));
  if (note->kind == ALL_GATHER) gather_from_peers(note, bytes);
  if (note->kind == RECV && note->from && bytes > 0)
    memmove(contents_at((uint64_t)note->to), contents_at((uint64_t)note->from), bytes);
  if (stalls_next) stall(stream), stalled_world = comm->world;

  size_t length = strlen(launches);
  length += snprintf(launches + length, sizeof launches - length, "%s rank %d gpu %d count %zu", NAMES[note->kind],
                     comm->rank, comm->gpu, note->count);
  if (length + 32 > sizeof launches) launches[0] = 0;
  else if (note->root == NONE) strcpy(launches + length, "\n");
  else sprintf(launches + length, " %s %d\n", note->kind >= SEND ? "peer" : "root", note->root);
  return SUCCESS;
}

// A send or a receive on registered memory skips its copy, and takes it that the other end is registered too.
// In a graph, NCCL registers whatever memory it can.
static int check_unregistered(const Note *note, bool is_captured) {
  uint64_t address = (uint64_t)(note->kind == SEND ? note->from : note->to);
  bool is_registered = is_captured && !is_switched_off("NCCL_GRAPH_REGISTER") && is_mapped_by_hand(address);
  for (const Registration *other = registrations; other; other = other->next)
    is_registered |= other->comm == note->comm && address - other->address < other->bytes;
  REQUIRE(!is_registered, "rank %d's %s is on registered memory, and its other end may not be", note->comm->rank,
          NAMES[note->kind]);
  return SUCCESS;
}

// These versions pick a kernel for it that they were built without.
static int check_average(const Note *note) {
  enum { AVG = 4 };
  if (note->op != AVG || nccl_version < 23000 || nccl_version >= 23207) return SUCCESS;
  for (const Registration *other = registrations; other; other = other->next) {
    uint64_t from = (uint64_t)note->from - other->address, to = (uint64_t)note->to - other->address;
    REQUIRE(!other->is_window || other->comm != note->comm || (from >= other->bytes && to >= other->bytes),
            "there is no kernel for an average on a window");
  }
  return SUCCESS;
}

static int launch(const Note *note, int *captured) {
  Stream *stream;
  set_context(&contexts[note->comm->gpu]);
  TRY(queue_on(note->stream, &stream));
  if (note->kind >= SEND && note->count > 0) TRY(check_unregistered(note, stream->capture != NULL));
  if (note->kind == ALL_REDUCE) TRY(check_average(note));
  *captured += stream->capture != NULL;
  return perform(stream, run_call, note->comm, note, sizeof *note);
}

static int make_registration(const Comm *comm, const void *start, size_t bytes, bool is_window, void **handle) {
  TRY(add_registration((uint64_t)start, bytes, comm->gpu));
  Registration made = {registrations, comm, (uint64_t)start, bytes, is_window};
  *handle = registrations = memcpy(malloc(sizeof made), &made, sizeof made);
  ++*(is_window ? &live.windows : &live.buffers);
  return SUCCESS;
}

static void end_registration(Registration **link) {
  Registration *registration = *link;
  *link = registration->next;
  remove_registration(registration->address);
  --*(registration->is_window ? &live.windows : &live.buffers);
  free(registration);
}

static void block_if_asked(bool *is_blocked) {
  if (!blocks_next) return;
  blocks_next = false;
  *is_blocked = true;
  while (stalled_world) wait_for_change();
  *is_blocked = false;
}

bool has_peer_in_process(const void *handle) {
  const Comm *comm = handle;
  for (const Comm *other = comms; other < comms + comm_count; other++)
    if (other != comm && other->world == comm->world) return true;
  return false;
}

void begin_graph_launch(const void *comm) {
  block_if_asked(&((Comm *)comm)->is_replaying);
  groups++;
}

void end_graph_launch(void) {
  stalls_next = false;
  heed_peers();
}

// What a receive gets: its send's bytes, or from a mirrored rank those that the group sends there. Null for none.
static const void *source_of(const Note *receive) {
  const Note *send = counterpart(receive, receive->root);
  for (const Note *other = notes; !send && are_peers_mirrored && other < notes + note_count; other++)
    if (other->kind == SEND && other->comm == receive->comm && other->root == receive->root) send = other;
  return send && send->count == receive->count && send->type == receive->type ? send->from : NULL;
}

// What NCCL 2.18 gets wrong in one communicator's part of a group.
static int check_old_group(const Comm *comm) {
  int collectives = 0, to_self = 0, with_peers = 0;
  for (const Note *note = notes; note < notes + note_count; note++) {
    if (note->comm != comm) continue;
    if (note->kind < SEND) collectives++;
    else if (note->root != comm->rank) with_peers++;
    else to_self += note->kind == SEND;
  }
  REQUIRE(!with_peers || !collectives, "a collective beside a send or receive would end in an illegal address");
  REQUIRE(!with_peers || to_self < 2, "a second send to the rank itself may meet the wrong receive");
  return SUCCESS;
}

static int run_group(int planted) {
  int saved = current_gpu();
  if (group_error || note_count == 0) return group_error ? group_error : planted;
  if (notes[0].kind != INIT) set_context(&contexts[notes[note_count - 1].comm->gpu]);
  TRY(planted);
  block_if_asked(&notes[0].comm->is_busy);
  int captured = 0;
  groups++;
  for (Note *note = notes; note < notes + note_count; note++) TRY(check_met(note));
  for (Note *note = notes; nccl_version < 21900 && note < notes + note_count; note++) TRY(check_old_group(note->comm));
  for (Note *note = notes; note < notes + note_count; note++) {
    if (note->kind == RECV) note->from = source_of(note);
    if (note->kind == INIT) note->comm->ready = true;
    else if (note->kind == WINDOW) TRY(make_registration(note->comm, note->from, note->count, true, (void **)note->to));
    else TRY(launch(note, &captured));
  }
  REQUIRE(captured == 0 || captured == note_count, "only some calls of the group are captured");
  stalls_next &= notes[0].kind <= WINDOW || captured;
  heed_peers();
  set_context(&contexts[saved]);
  return SUCCESS;
}

int ncclGroupStart(void) {
  CALL;
  if (depth == 0) notes = malloc(NOTES * sizeof *notes);
  depth++, all_depths++;
  return SUCCESS;
}

int ncclGroupEnd(void) {
  RELEASE;
  REQUIRE(depth > 0, "no group is open");
  depth--, all_depths--;
  if (depth > 0) return spoil(planted);
  if (is_non_blocking() && note_count > 0 && !group_error && !planted) {
    REQUIRE(!deferred.notes, "an earlier group is still in progress");
    deferred.notes = notes, deferred.count = note_count, deferred.polls = POLLS;
    note_count = 0;
    return IN_PROGRESS;
  }
  int status = run_group(planted);
  free(notes);
  note_count = group_error = 0;
  return status;
}

static int poll_deferred(void) {
  if (--deferred.polls > 0) return IN_PROGRESS;
  notes = deferred.notes, note_count = deferred.count;
  deferred.notes = NULL;
  int status = run_group(SUCCESS);
  free(notes);
  note_count = 0;
  return status;
}

static bool is_deferred(const Comm *comm) {
  for (int at = 0; deferred.notes && at < deferred.count; at++)
    if (deferred.notes[at].comm == comm) return true;
  return false;
}

int ncclGetVersion(int *version) {
  *version = nccl_version;
  return SUCCESS;
}

const char *ncclGetErrorString(int status) { return status ? "NCCL's own words" : "no error"; }
const char *ncclGetLastError(Comm *comm) { return comm ? "" : "NCCL's last warning"; }

int ncclGetUniqueId(UniqueId *id) {
  CALL;
  *id = (UniqueId){.world = ++worlds};
  // The processes of a fabric must not make the same ids.
  if (is_on_fabric() && getrandom(&id->world, sizeof id->world, 0) < 0) complain("there are no random bytes");
  return SUCCESS;
}

static int init_rank(Comm **comm, int size, UniqueId id, int rank) {
  REQUIRE(IS_IN(current_context(), contexts, GPUS), "no primary context is current");
  REQUIRE(is_on_fabric() || (id.world > 0 && id.world <= worlds), "the id is not from ncclGetUniqueId");
  REQUIRE(rank >= 0 && rank < size, "there is no rank %d of %d", rank, size);
  REQUIRE(comm_count < COMMUNICATORS, "more than %d communicators are made", COMMUNICATORS);
  for (const Comm *other = comms; other < comms + comm_count; other++)
    REQUIRE(other->world != id.world || other->rank != rank, "rank %d of this id is taken", rank);
  *comm = &comms[comm_count++];
  **comm = (Comm){.world = id.world, .rank = rank, .size = size, .gpu = current_gpu(), .live = true};
  live.communicators++;
  return add_note((Note){.kind = INIT, .count = size, .comm = *comm});
}

int ncclCommInitRank(Comm **comm, int size, UniqueId id, int rank) {
  LOCKED;
  *comm = NULL;
  TRY(spoil(begin(__func__)));
  last_config[0] = 0;
  return spoil(init_rank(comm, size, id, rank));
}

typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cluster_size, min_ctas, max_ctas;
  const char *net_name;
  int split_share, traffic_class;
} Config;

static int read_config(const Config *config) {
  REQUIRE(config->magic == 0xcafebeef && config->size == sizeof *config, "the record is not initialized");
  REQUIRE(config->blocking == INT_MIN && config->cluster_size == INT_MIN && config->split_share == INT_MIN,
          "a field that should be unset is not");
  // An unset maximum counts as the least number.
  REQUIRE(config->min_ctas <= config->max_ctas, "minCTAs is above maxCTAs");
  REQUIRE(config->traffic_class == INT_MIN || (nccl_version >= 22600 && config->version >= 22500),
          "trafficClass is dropped in silence");
  FILE *out = fmemopen(last_config, sizeof last_config, "w");
  if (config->min_ctas != INT_MIN) fprintf(out, "minCTAs=%d ", config->min_ctas);
  if (config->max_ctas != INT_MIN) fprintf(out, "maxCTAs=%d ", config->max_ctas < 64 ? config->max_ctas : 64);
  if (config->net_name) fprintf(out, "netName=%s ", config->net_name);
  if (config->traffic_class != INT_MIN) fprintf(out, "trafficClass=%d ", config->traffic_class);
  fclose(out);
  return SUCCESS;
}

void print_config(FILE *out) { fputs(last_config, out); }

int ncclCommInitRankConfig(Comm **comm, int size, UniqueId id, int rank, const Config *config) {
  LOCKED;
  *comm = NULL;
  TRY(spoil(begin(__func__)));
  TRY(spoil(read_config(config)));
  return spoil(init_rank(comm, size, id, rank));
}

int ncclCommGetAsyncError(Comm *comm, int *status) {
  CALL;
  REQUIRE(is_live(comm), "the communicator is not live");
  if (is_deferred(comm)) {
    *status = poll_deferred();
    return SUCCESS;
  }
  // This is asked only of work that is overdue, and may be the one sign that somebody is waiting for it.
  finish_everything();
  *status = comm->world == stalled_world ? stall_status : SUCCESS;
  return SUCCESS;
}

int ncclCommRevoke(Comm *comm, int flags) {
  CALL;
  REQUIRE(is_live(comm) && flags == 0, "the communicator is not live, or the flags are %d", flags);
  REQUIRE(!is_in_a_graph(comm), "the abort would then free what a graph still uses");
  if (comm->world == stalled_world) end_stall();
  return SUCCESS;
}

static void await_graphs(const Comm *comm) {
  for (int waited = 0; is_in_a_graph(comm); waited++) {
    if (waited == MILLISECONDS_FOR_GRAPHS) return complain("it would wait for good for a graph to be destroyed");
    pause_briefly();
  }
}

static int end(Comm *comm, bool aborts) {
  REQUIRE(is_live(comm), "the communicator is not live");
  // An abort ends the kernels first, and keeps the communicator for as long as it is in a graph.
  if (aborts && comm->is_replaying) end_stall();
  while (aborts && comm->is_replaying) pause_briefly();
  if (comm->is_busy) complain("another thread is inside a call on the communicator");
  REQUIRE(aborts || (comm->ready && comm->world != stalled_world), "only an abort ends a communicator that is stuck");
  // It frees, which waits for a GPU: for one rank's kernel, say, whose peer's launch it holds up.
  if (all_depths > depth && !has_remote_ranks) complain("another thread is launching for several ranks");
  for (Registration **link = &registrations; *link;) {
    if ((*link)->comm == comm && !aborts && !failures_given() && !is_in_a_graph(comm))
      complain("memory is still registered");
    if ((*link)->comm == comm) end_registration(link);
    else link = &(*link)->next;
  }
  comm->live = false;
  set_context(&contexts[current_gpu()]);
  for (const Comm *other = comms; other < comms + comm_count; other++)
    if (other->world == comm->world && other->live) return live.communicators--, SUCCESS;
  // The last rank's call waits for the kernels of all.
  if (comm->world == stalled_world) end_stall();
  for (const Comm *other = comms; other < comms + comm_count; other++)
    if (other->world == comm->world) finish(&other->clock), await_graphs(other);
  live.communicators--;
  return SUCCESS;
}

int ncclCommDestroy(Comm *comm) {
  RELEASE;
  TRY(end(comm, false));
  return planted;
}

__attribute__((destructor)) static void unload(void) {
  if (is_aborting) complain("the process exits under an abort, which would then crash");
}

int ncclCommAbort(Comm *comm) {
  RELEASE;
  is_aborting = abort_milliseconds > 0;
  for (int waited = 0; waited < abort_milliseconds; waited++) pause_briefly();
  is_aborting = false;
  TRY(end(comm, true));
  return planted;
}

static int check_call(Note note) {
  // This refusal is how a caller has a group dropped.
  if (!note.comm) return INVALID_ARGUMENT;
  REQUIRE(is_live(note.comm) && note.comm->ready, "the communicator is not live");
  REQUIRE(!is_deferred(note.comm), "an earlier group is still in progress");
  REQUIRE(note.type >= 0 && note.type < 10 && note.op >= 0 && note.op < 5, "type %d, op %d", note.type, note.op);
  bool is_rooted = note.kind == REDUCE || note.kind == BROADCAST || note.kind >= SEND;
  REQUIRE(!is_rooted || (note.root >= 0 && note.root < note.comm->size), "there is no rank %d", note.root);
  for (const Note *other = notes; other < notes + note_count; other++)
    REQUIRE(other->comm != note.comm || other->stream == note.stream, "one rank's calls are on several streams");
  return add_note(note);
}

static int enqueue(const char *function, Note note) {
  LOCKED;
  TRY(spoil(begin(function)));
  return spoil(check_call(note));
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
  return enqueue(__func__, (Note){ALL_REDUCE, from, to, count, type, op, NONE, comm, stream});
}

int ncclReduce(const void *from, void *to, size_t count, int type, int op, int root, Comm *comm, void *stream) {
  return enqueue(__func__, (Note){REDUCE, from, to, count, type, op, root, comm, stream});
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Comm *comm, void *stream) {
  return enqueue(__func__, (Note){BROADCAST, from, to, count, type, 0, root, comm, stream});
}

int ncclAllGather(const void *from, void *to, size_t count, int type, Comm *comm, void *stream) {
  return enqueue(__func__, (Note){ALL_GATHER, from, to, count, type, 0, NONE, comm, stream});
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
  return enqueue(__func__, (Note){REDUCE_SCATTER, from, to, count, type, op, NONE, comm, stream});
}

int ncclSend(const void *from, size_t count, int type, int peer, Comm *comm, void *stream) {
  return enqueue(__func__, (Note){SEND, from, NULL, count, type, 0, peer, comm, stream});
}

int ncclRecv(void *to, size_t count, int type, int peer, Comm *comm, void *stream) {
  return enqueue(__func__, (Note){RECV, NULL, to, count, type, 0, peer, comm, stream});
}

// NCCL 2.18 has none of these.
#ifndef WITHOUT_REGISTRATION

int ncclMemAlloc(uint64_t *address, size_t bytes) {
  CALL;
  REQUIRE(IS_IN(current_context(), contexts, GPUS), "no primary context is current");
  REQUIRE(bytes > 0, "no bytes are asked for");
  return allocate_mapped(current_gpu(), bytes, address) ? UNHANDLED_CUDA_ERROR : SUCCESS;
}

int ncclMemFree(uint64_t address) {
  RELEASE;
  REQUIRE(IS_IN(current_context(), contexts, GPUS), "no primary context is current");
  REQUIRE(!is_anything_stalled(), "it would wait for a kernel that waits for a peer");
  TRY(free_mapped(address));
  return planted;
}

int ncclCommRegister(Comm *comm, void *start, size_t bytes, void **handle) {
  CALL;
  REQUIRE(is_live(comm), "the communicator is not live");
  *handle = NULL;
  return is_switched_off("NCCL_LOCAL_REGISTER") ? SUCCESS : make_registration(comm, start, bytes, false, handle);
}

static int note_window(Comm *comm, void *start, size_t bytes, void **handle, int flags) {
  REQUIRE(is_live(comm) && !is_deferred(comm), "the communicator is not live, or has a group in progress");
  REQUIRE(flags == SYMMETRIC, "the flags are %d", flags);
  REQUIRE(nccl_version >= 22907, "no abort would end a kernel on this window");
  *handle = NULL;
  if (is_switched_off("NCCL_WIN_ENABLE")) return SUCCESS;
  // It waits for its peers on a socket, and nothing else ends that wait.
  while (is_set("STANDIN_HOLD_WINDOWS")) pause_briefly();
  return add_note((Note){.kind = WINDOW, .from = start, .to = handle, .count = bytes, .comm = comm});
}

int ncclCommWindowRegister(Comm *comm, void *start, size_t bytes, void **handle, int flags) {
  LOCKED;
  TRY(spoil(begin(__func__)));
  return spoil(note_window(comm, start, bytes, handle, flags));
}

static int deregister(Comm *comm, Registration *registration, bool is_window) {
  Registration **link = &registrations;
  REQUIRE(is_live(comm), "the communicator is not live");
  while (*link && *link != registration) link = &(*link)->next;
  REQUIRE(*link && registration->comm == comm && registration->is_window == is_window, "it has no such handle");
  REQUIRE(is_within(&comm->clock, &finished), "a call may still be using the memory");
  end_registration(link);
  return SUCCESS;
}

int ncclCommDeregister(Comm *comm, Registration *registration) {
  CALL;
  return deregister(comm, registration, false);
}

int ncclCommWindowDeregister(Comm *comm, Registration *registration) {
  CALL;
  return deregister(comm, registration, true);
}

#endif
