// The limit on the CPU: threads that copy bytes. They take pieces as they become free, as the module's do: with
// fixed shares the slowest thread would set the time.
#include "clock.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { PIECE = 512 << 10 };

struct job {
  char **to, **from;
  size_t bytes;
  int buffers, threads, streaming;
  long iterations;
  pthread_barrier_t barrier;
  // The next piece, in even and in odd iterations. One counter is reset while the other is in use.
  atomic_size_t next[2];
};

struct worker {
  struct job *job;
  int index;
  pthread_t thread;
  double seconds;
};

// Stores that pass the cache by. memcpy chooses them only above a size that a piece does not reach.
static void stream(char *to, const char *from, size_t bytes) {
  size_t at = 0;
#ifdef __SSE2__
  if ((uintptr_t)to % 16 == 0) {
    for (; at + 16 <= bytes; at += 16)
      _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    _mm_sfence();
  }
#endif
  memcpy(to + at, from + at, bytes - at);
}

static void *work(void *argument) {
  struct worker *worker = argument;
  struct job *job = worker->job;
  size_t each = (job->bytes + PIECE - 1) / PIECE;
  pthread_barrier_wait(&job->barrier);
  double start = now();
  for (long i = 0; i < job->iterations; i++) {
    if (worker->index == 0)
      job->next[(i + 1) % 2] = 0;
    for (size_t piece; (piece = job->next[i % 2]++) < each * job->buffers;) {
      size_t b = piece / each, first = piece % each * PIECE;
      size_t bytes = job->bytes - first < PIECE ? job->bytes - first : PIECE;
      if (job->streaming)
        stream(job->to[b] + first, job->from[b] + first, bytes);
      else
        memcpy(job->to[b] + first, job->from[b] + first, bytes);
    }
    pthread_barrier_wait(&job->barrier);
  }
  worker->seconds = now() - start;
  return NULL;
}

double threads_copy(char **to, char **from, int buffers, size_t bytes, int threads, int streaming, long iterations) {
  struct job job = {.to = to, .from = from, .bytes = bytes, .buffers = buffers,
                    .threads = threads, .streaming = streaming, .iterations = iterations};
  struct worker workers[threads];
  pthread_barrier_init(&job.barrier, NULL, threads);
  for (int i = 0; i < threads; i++) {
    workers[i] = (struct worker){.job = &job, .index = i};
    if (pthread_create(&workers[i].thread, NULL, work, &workers[i]) != 0)
      abort();
  }
  double seconds = 0;
  for (int i = 0; i < threads; i++) {
    pthread_join(workers[i].thread, NULL);
    if (workers[i].seconds > seconds)
      seconds = workers[i].seconds;
  }
  pthread_barrier_destroy(&job.barrier);
  return seconds;
}
