// Modules and launches. No kernel runs, but its parameters say which bytes it would use.
#include "standin.h"
#include <stddef.h>

enum { MODULES = 256, PARTIAL_BYTES = 32 };

typedef struct Module Module;
typedef int Check(const Module *module, Stream *stream, void **parameters, unsigned blocks);

struct Module {
  int gpu;
  bool live;
  Check *check;
  // Bytes of an element, or 1 where the PTX does not say.
  size_t size;
};

int kernels_run;

static Module modules[MODULES];
static int module_count;

static uint64_t word(void **parameters, int index) { return *(uint64_t *)parameters[index]; }

static int check_update(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  (void)blocks;
  size_t bytes = word(parameters, 2) * module->size;
  TRY(use(stream, stream->gpu, word(parameters, 1), bytes, READ));
  return use(stream, stream->gpu, word(parameters, 0), bytes, WRITE);
}

static int check_pointwise(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  (void)blocks;
  size_t bytes = word(parameters, 3) * module->size;
  TRY(use(stream, stream->gpu, word(parameters, 1), bytes, READ));
  TRY(use(stream, stream->gpu, word(parameters, 2), bytes, READ));
  return use(stream, stream->gpu, word(parameters, 0), bytes, WRITE);
}

// `Job` in kernels/index.cu.
typedef struct {
  uint64_t whole, packed, indices, slabs, size, count, width, abreast;
  uint32_t unit_bytes, unpacks;
  uint64_t listed[256];
  uint8_t positions[256];
} IndexJob;

static int check_index(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  (void)module;
  const IndexJob *job = parameters[0];
  uint64_t slab_units = job->count * job->width, total = job->slabs * slab_units;
  REQUIRE(job->abreast <= job->slabs, "more slabs are abreast than there are");
  REQUIRE(job->abreast ? blocks == (job->abreast * slab_units + 255) / 256 : blocks <= (total + 1023) / 1024,
          "%u blocks do not suit the units", blocks);
  REQUIRE((job->whole | job->packed) % job->unit_bytes == 0, "a unit is not aligned");
  REQUIRE(job->indices || job->count <= 256, "the indices are not listed");
  if (job->indices) TRY(use(stream, stream->gpu, job->indices, job->count * sizeof(uint64_t), READ));
  size_t bytes = total * job->unit_bytes;
  TRY(use(stream, stream->gpu, job->whole, bytes / job->count * job->size, job->unpacks ? WRITE : READ));
  return use(stream, stream->gpu, job->packed, bytes, job->unpacks ? READ : WRITE);
}

static int check_cast(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  (void)blocks;
  // build.lua defines the list, in the order of the types' codes.
  static const size_t SIZES[] = {DTYPE_SIZES};
  uint32_t to = *(uint32_t *)parameters[3];
  REQUIRE(to < sizeof SIZES / sizeof *SIZES, "there is no type %u", to);
  TRY(use(stream, stream->gpu, word(parameters, 1), word(parameters, 2) * module->size, READ));
  return use(stream, stream->gpu, word(parameters, 0), word(parameters, 2) * SIZES[to], WRITE);
}

static int check_summarize(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  REQUIRE(is_pinned(word(parameters, 3), blocks * PARTIAL_BYTES), "the results go outside pinned memory");
  memset((void *)word(parameters, 3), 0, blocks * PARTIAL_BYTES);
  TRY(use(stream, stream->gpu, word(parameters, 0), word(parameters, 2) * module->size, READ));
  return use(stream, stream->gpu, word(parameters, 1), word(parameters, 2) * module->size, READ);
}

// `Table` and `Header` in kernels/transfer.cu.
typedef struct {
  uint64_t count;
  uint32_t first_tile;
  uint8_t source_at, sources, target_at, targets;
} Header;

typedef struct {
  uint32_t tiles;
  uint16_t transfers, op;
  uint64_t skewed, done;
  union {
    Header headers[127];
    uint64_t words[254];
  };
} Table;

static int check_transfer(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  const Table *table = parameters[0];
  // The words are never set, so the host falls back to waiting for the stream.
  REQUIRE(!table->done || is_pinned(table->done, blocks * sizeof(uint32_t)), "the blocks report outside pinned memory");
  for (const Header *job = table->headers; job < table->headers + table->transfers; job++) {
    REQUIRE(job->first_tile < table->tiles && blocks <= table->tiles, "a transfer or a block has no tile");
    for (int at = 0; at < job->sources; at++)
      TRY(use(stream, stream->gpu, table->words[job->source_at + at], job->count * module->size, READ));
    for (int at = 0; at < job->targets; at++)
      TRY(use(stream, stream->gpu, table->words[job->target_at + at], job->count * module->size, WRITE));
  }
  return SUCCESS;
}

// kernels/transfer_short.cu gets only the front of the table.
static int check_short_transfer(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  Table front = {0};
  memcpy(&front, parameters[0], offsetof(Table, words[29]));
  return check_transfer(module, stream, (void *[]){&front}, blocks);
}

// `Fan` in kernels/fan.cu.
typedef struct {
  uint64_t source, bytes;
  uint32_t tiles, stripe, targets;
  uint64_t target[64];
} Fan;

static int check_fan(const Module *module, Stream *stream, void **parameters, unsigned blocks) {
  const Fan *fan = parameters[0];
  REQUIRE(module->size == 1 && fan->stripe && blocks <= fan->tiles * fan->targets, "a block has no tile of bytes");
  for (uint32_t at = 0; at < fan->targets; at++) TRY(use(stream, stream->gpu, fan->target[at], fan->bytes, WRITE));
  return use(stream, stream->gpu, fan->source, fan->bytes, READ);
}

int cuModuleLoadData(Module **module, const char *ptx) {
  CALL;
  static const struct {
    const char *source;
    Check *check;
  } KERNELS[] = {{"update", check_update}, {"cast", check_cast}, {"summarize", check_summarize},
                 {"transfer", check_transfer}, {"fan", check_fan}, {"pointwise", check_pointwise},
                 {"index", check_index}, {"transfer_short", check_short_transfer}};
  REQUIRE(IS_IN(current_context(), contexts, GPUS), "no primary context is current");
  REQUIRE(module_count < MODULES, "more than %d modules are loaded", MODULES);
  Module loaded = {.gpu = current_context()->gpu, .live = true, .size = 1};
  char source[32] = "";
  sscanf(ptx, "// @generated from %31[a-z_]", source);
  for (size_t at = 0; at < sizeof KERNELS / sizeof *KERNELS; at++)
    if (!strcmp(source, KERNELS[at].source)) loaded.check = KERNELS[at].check;
  REQUIRE(loaded.check, "the stand-in has no kernel '%s'", source);
  const char *lanes = strstr(ptx, " LANES = ");
  if (lanes) loaded.size = 16 / atoi(strchr(lanes, '=') + 1);
  *module = &modules[module_count++];
  **module = loaded;
  live.modules++;
  return SUCCESS;
}

static int check_module(const Module *module) {
  REQUIRE(IS_IN(module, modules, module_count) && module->live, "the module is not live");
  REQUIRE(current_context() == &contexts[module->gpu], "the module is GPU %d's, but not the context", module->gpu);
  return SUCCESS;
}

int cuModuleGetFunction(Module **function, Module *module, const char *name) {
  CALL;
  REQUIRE(!strcmp(name, "run"), "there is no kernel '%s'", name);
  *function = module;
  return check_module(module);
}

int cuModuleUnload(Module *module) {
  RELEASE;
  TRY(check_module(module));
  module->live = false;
  live.modules--;
  return planted;
}

static int count_kernel(Stream *stream, const void *data) {
  (void)stream, (void)data;
  kernels_run++;
  return SUCCESS;
}

int cuLaunchKernel(Module *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *handle, void **parameters, void **extra) {
  CALL;
  Stream *stream;
  REQUIRE(blocks > 0 && blocks <= INT32_MAX && threads > 0 && threads <= 1024, "%u blocks of %u", blocks, threads);
  REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !shared && !extra, "the launch is not a plain, flat one");
  TRY(check_module(function));
  TRY(queue_on(handle, &stream));
  TRY(perform(stream, count_kernel, NULL, "", 0));
  return function->check(function, stream, parameters, blocks);
}
