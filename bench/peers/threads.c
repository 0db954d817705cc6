// The limit on the CPU: threads that copy bytes, each its own share of every buffer.
#include "clock.h"
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

struct job {
  char **to, **from;
  size_t bytes;
  int buffers, threads, streaming;
  long iterations;
  pthread_barrier_t barrier;
};

struct worker {
  struct job *job;
  int index;
  pthread_t thread;
  double seconds;
};

// Stores that pass the cache by. memcpy chooses them only above a size that a thread's share may not reach.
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

static size_t boundary(const struct job *job, int index) {
  return index == job->threads ? job->bytes : job->bytes / job->threads / 64 * 64 * index;
}

static void *work(void *argument) {
  struct worker *worker = argument;
  struct job *job = worker->job;
  size_t first = boundary(job, worker->index), bytes = boundary(job, worker->index + 1) - first;
  pthread_barrier_wait(&job->barrier);
  double start = now();
  for (long i = 0; i < job->iterations; i++) {
    for (int b = 0; b < job->buffers; b++) {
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
