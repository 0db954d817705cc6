-- Processes that exit with a thread still inside NCCL. The real crash needs a race, which a stand-in can lose on cue.
local Stage = require 'spec.support.process.stage'
local build = require 'spec.support.standin.build'
local cc = require 'spec.support.cc'
local contains = require 'spec.support.process.contains'

-- Its function STUCK returns to its work only once the teardown has begun. The program's handler runs after that.
local LIBRARY = [[
  #include <pthread.h>
  #include <stdatomic.h>
  #include <stdio.h>
  #include <stdlib.h>
  #include <unistd.h>
  static atomic_int is_torn_down, has_noticed;
  static void fault(void) { *(volatile int *)8 = 0; }
  static void nothing(void) {}
  static void tear_down(void) {
    is_torn_down = 1;
    for (int waited = 0; waited < 1000 && !has_noticed; waited++) usleep(1000);
    usleep(50000);
    IN_TEARDOWN();
  }
  static int input[2] = {-1, -1};
  // The reader must return, since the last flush of a newer glibc waits for it.
  static void programs_handler(void) { puts("handled"), close(input[1]); }
  // NCCL registers some of its handlers as it starts.
  static void register_late(void) { usleep(700000), atexit(tear_down), setenv("HAS_STARTED", "", 1); }
  static void *read_pipe(void *unused) { return getchar(), unused; }
  static void await_input(void) {
    pthread_t reader;
    pipe(input), dup2(input[0], 0), pthread_create(&reader, 0, read_pipe, 0);
  }
  __attribute__((constructor)) static void load(void) { atexit(programs_handler), atexit(tear_down); }
  int STUCK(void) {
    AT_START();
    while (!is_torn_down) usleep(1000);
    has_noticed = 1;
    IN_THREAD();
  }
]]

local FAILED_INIT = [[
  raises(function() nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2, timeout = 0.2 } end, 'timeout')
]]

local LATE_START = FAILED_INIT .. [[
  while not os.getenv('HAS_STARTED') do core.sleep(0.01) end
]]

local OPEN_WORLD = [[
  require('spec.support.standin.control').allowRemoteRanks()
  local comm = nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2 }
]]

local STATUS, SEGMENTATION_FAULT = 7, 139

local function finishesItsExit(process)
  assert.equal('buffered\nhandled', process:finish(STATUS))
end

local function warns(process)
  contains(process:finish(STATUS), 'buffered', 'crashed as it exited', 'exit handlers may not have run')
end

local function crashes(process)
  assert.not_matches('crashed as it exited', process:finish(SEGMENTATION_FAULT))
end

local CASES = {
  { 'finishes its exit if a start that timed out faults', FAILED_INIT, finishesItsExit, thread = 'fault' },
  { 'finishes its exit if a start that timed out aborts', FAILED_INIT, finishesItsExit, thread = 'abort' },
  {
    'finishes its exit if such a start has added to the teardown',
    LATE_START,
    finishesItsExit,
    start = 'register_late',
    thread = 'fault',
  },
  { 'finishes its exit while another thread waits for input', FAILED_INIT, finishesItsExit, start = 'await_input' },
  { "finishes its exit if a world's end faults", OPEN_WORLD, finishesItsExit, stuck = 'Destroy', thread = 'fault' },
  {
    'keeps its status if the teardown waits for such a thread',
    FAILED_INIT,
    warns,
    thread = 'fault',
    teardown = 'pause',
  },
  { 'keeps its status if the teardown itself faults', FAILED_INIT, warns, teardown = 'fault' },
  { 'hides no crash when no thread is left inside NCCL', OPEN_WORLD, crashes, stuck = 'Unused', teardown = 'fault' },
}

describe('on a stand-in whose teardown crashes, a process', function()
  if not cc.available then
    return pending('needs cc')
  end

  local stage = Stage.between(lazy_setup, lazy_teardown)
  local processes = {}

  -- Each waits 3 s for its thread, so all start together.
  lazy_setup(function()
    local env = { LUA_NCCL_BACKEND = 'cuda', LD_LIBRARY_PATH = build(stage.folder) }
    for index, case in ipairs(CASES) do
      env.LUA_NCCL_LIBRARY = cc.library(('%s/nccl-%d.so'):format(stage.folder, index), LIBRARY, {
        '-DSTUCK=ncclComm' .. (case.stuck or 'InitRank'),
        '-DAT_START=' .. (case.start or 'nothing'),
        '-DIN_THREAD=' .. (case.thread or 'pause'),
        '-DIN_TEARDOWN=' .. (case.teardown or 'nothing'),
        '-pthread',
        '-Wl,--no-as-needed',
        '-L' .. stage.folder,
        '-lcuda',
      })
      local source = ([[%s
        io.stdout:setvbuf('full', 4096)
        io.write('buffered\n')
        os.exit(%d)
      ]]):format(case[2], STATUS)
      processes[index] = stage:lua(stage:script(source, index .. '.lua'), env)
    end
  end)

  for index, case in ipairs(CASES) do
    it(case[1], function()
      case[3](processes[index])
    end)
  end
end)
