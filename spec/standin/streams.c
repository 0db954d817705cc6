// Streams and events. Work counts as unfinished until the host has waited for it, or has asked several times.
#include "standin.h"

enum { EVENTS = 512, NON_BLOCKING = 1, POLLS = 3, HELD_WRITES = 256 };

typedef struct {
  int gpu, polls;
  bool recorded;
  Clock clock;
} Event;

typedef struct {
  uint64_t address, value;
  size_t bytes;
} Write;

Clock finished;

// The first GPUS streams are the default ones.
static Stream streams[STREAMS] = {
    {.index = 0, .gpu = 0}, {.index = 1, .gpu = 1}, {.index = 2, .gpu = 2}, {.index = 3, .gpu = 3}};
static int stream_count = GPUS, stream_polls[STREAMS];
static Event events[EVENTS];

// For each stream, the operation that does not end, or 0.
static Clock stalls;
static Write held_writes[HELD_WRITES];
static int held_count;

void join(Clock *clock, const Clock *other) {
  for (int at = 0; at < stream_count; at++)
    if (other->of[at] > clock->of[at]) clock->of[at] = other->of[at];
}

void finish_everything(void) {
  for (int at = 0; at < stream_count; at++) join(&finished, &streams[at].clock);
}

Stream *create_stream(int gpu, bool urgent) {
  if (stream_count == STREAMS) return NULL;
  streams[stream_count] = (Stream){.index = stream_count, .gpu = gpu, .live = true, .urgent = urgent};
  return &streams[stream_count++];
}

static int find_any_stream(void *handle, Stream **stream) {
  Context *context = current_context();
  REQUIRE(IS_IN(context, contexts, GPUS), "no primary context is current");
  // 1 and 2 name the legacy and the per-thread default stream.
  bool is_default = (uintptr_t)handle <= 2;
  *stream = is_default ? &streams[context->gpu] : handle;
  REQUIRE(is_default || (IS_IN(*stream, streams, stream_count) && (*stream)->live), "the stream is not live");
  return SUCCESS;
}

int find_stream(void *handle, Stream **stream) {
  TRY(find_any_stream(handle, stream));
  int current = current_context()->gpu;
  REQUIRE((*stream)->gpu == current, "the stream is GPU %d's, but the context is GPU %d's", (*stream)->gpu, current);
  return SUCCESS;
}

int queue_on(void *handle, Stream **stream) {
  TRY(find_stream(handle, stream));
  join(&(*stream)->clock, &finished);
  (*stream)->clock.of[(*stream)->index]++;
  return SUCCESS;
}

static bool is_stalled(const Clock *clock) {
  for (int at = 0; at < stream_count; at++)
    if (stalls.of[at] && clock->of[at] >= stalls.of[at]) return true;
  return false;
}

static int store(Write write) {
  REQUIRE(is_pinned(write.address, write.bytes) && write.address % write.bytes == 0,
          "a stream writes outside live pinned memory");
  if (write.bytes == 8) __atomic_store_n((uint64_t *)write.address, write.value, __ATOMIC_RELEASE);
  else __atomic_store_n((uint32_t *)write.address, write.value, __ATOMIC_RELEASE);
  return SUCCESS;
}

void stall(Stream *stream) { stalls.of[stream->index] = stream->clock.of[stream->index]; }

void resume(void) {
  stalls = (Clock){0};
  for (int at = 0; at < held_count; at++) store(held_writes[at]);
  held_count = 0;
  announce_change();
}

static int await(Clock clock) {
  while (is_stalled(&clock)) wait_for_change();
  join(&finished, &clock);
  return SUCCESS;
}

static int poll(const Clock *clock, int *polls) {
  bool done = true;
  for (int at = 0; at < stream_count; at++) done &= clock->of[at] <= finished.of[at];
  if (is_stalled(clock) || (!done && ++*polls % POLLS != 0)) return NOT_READY;
  return await(*clock);
}

int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
  CALL;
  REQUIRE(IS_IN(current_context(), contexts, GPUS), "no primary context is current");
  REQUIRE(flags == NON_BLOCKING, "the stream would synchronise with the default one");
  *stream = create_stream(current_context()->gpu, priority < 0);
  REQUIRE(*stream, "more than %d streams are made", STREAMS);
  ++*(priority < 0 ? &live.urgent_streams : &live.streams);
  return SUCCESS;
}

int cuStreamDestroy_v2(void *handle) {
  RELEASE;
  Stream *stream;
  TRY(find_stream(handle, &stream));
  REQUIRE(stream->live, "it is a default stream");
  stream->live = false;
  --*(stream->urgent ? &live.urgent_streams : &live.streams);
  return planted;
}

int cuStreamGetCtx(void *handle, Context **context) {
  CALL;
  Stream *stream;
  TRY(find_any_stream(handle, &stream));
  *context = &contexts[stream->gpu];
  return SUCCESS;
}

int cuStreamSynchronize(void *handle) {
  CALL;
  Stream *stream;
  TRY(find_stream(handle, &stream));
  return await(stream->clock);
}

int cuStreamQuery(void *handle) {
  CALL;
  Stream *stream;
  TRY(find_stream(handle, &stream));
  return poll(&stream->clock, &stream_polls[stream->index]);
}

static int queue_write(void *handle, Write write, unsigned flags) {
  Stream *stream;
  REQUIRE(flags == 0, "the write is not ordered after earlier ones");
  TRY(queue_on(handle, &stream));
  if (!is_stalled(&stream->clock)) return store(write);
  REQUIRE(held_count < HELD_WRITES, "more than %d writes wait behind a stalled kernel", HELD_WRITES);
  held_writes[held_count++] = write;
  return SUCCESS;
}

int cuStreamWriteValue64_v2(void *handle, uint64_t address, uint64_t value, unsigned flags) {
  CALL;
  return queue_write(handle, (Write){address, value, 8}, flags);
}

int cuStreamWriteValue32_v2(void *handle, uint64_t address, uint32_t value, unsigned flags) {
  CALL;
  return queue_write(handle, (Write){address, value, 4}, flags);
}

int cuEventCreate(Event **event, unsigned flags) {
  CALL;
  (void)flags;
  REQUIRE(IS_IN(current_context(), contexts, GPUS), "no primary context is current");
  REQUIRE(live.events < EVENTS, "more than %d events are made", EVENTS);
  *event = &events[live.events++];
  (*event)->gpu = current_context()->gpu;
  return SUCCESS;
}

int cuEventRecord(Event *event, void *handle) {
  CALL;
  Stream *stream;
  TRY(find_stream(handle, &stream));
  REQUIRE(IS_IN(event, events, live.events) && event->gpu == stream->gpu, "the event is not GPU %d's", stream->gpu);
  *event = (Event){.gpu = stream->gpu, .recorded = true, .clock = stream->clock};
  return SUCCESS;
}

static int check_recorded(Event *event) {
  REQUIRE(IS_IN(event, events, live.events) && event->recorded, "the event has not been recorded");
  return SUCCESS;
}

int cuStreamWaitEvent(void *handle, Event *event, unsigned flags) {
  CALL;
  Stream *stream;
  REQUIRE(flags == 0, "the flags are %u", flags);
  TRY(find_stream(handle, &stream));
  TRY(check_recorded(event));
  join(&stream->clock, &event->clock);
  return SUCCESS;
}

int cuEventQuery(Event *event) {
  CALL;
  TRY(check_recorded(event));
  return poll(&event->clock, &event->polls);
}

int cuEventSynchronize(Event *event) {
  CALL;
  TRY(check_recorded(event));
  return await(event->clock);
}
