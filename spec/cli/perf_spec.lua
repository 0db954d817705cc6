local Case = require 'nccl.cli.perf.case'
local child = require 'spec.support.child'
local collectives = require 'nccl.cli.perf.collectives'
local dkjson = require 'dkjson'
local nccl = require 'nccl'
local pattern = require 'nccl.cli.perf.pattern'
local plot = require 'nccl.cli.perf.plot'
local route = require 'spec.support.route'
local shell = require 'spec.support.shell'
local sizes = require 'nccl.cli.perf.sizes'
local words = require('pl.stringx').split

--- Runs `lua-nccl` with the words of `line` and then `extra`: on the CPU, or with `onRoute` on this run's route.
local function command(line, extra, onRoute)
  local list = words('interpreter bin/lua-nccl ' .. line)
  list[1] = child.interpreter
  for _, word in ipairs(extra or {}) do
    list[#list + 1] = word
  end
  return shell.run(list, { env = child.environment({}, not onRoute) })
end

--- The cells of each row that a successful run printed.
local function rowsOf(result)
  local rows = {}
  for line in shell.succeeded(result):gmatch('[^\n]+') do
    rows[#rows + 1] = line:find('^ +%d') and words(line) or nil
  end
  return rows
end

local function column(rows, index)
  local cells = {}
  for i, row in ipairs(rows) do
    cells[i] = row[index]
  end
  return table.concat(cells, ' ')
end

describe('lua-nccl perf #native', function()
  local folder, remove
  before_each(function()
    folder, remove = shell.folder()
  end)
  after_each(function()
    remove()
  end)

  it('prints the columns of nccl-tests and names the transport', function()
    local result = command('perf all_reduce -b 1K -e 1M -f 32 -g 2 -n 2 -w 1', {}, true)
    local rows = rowsOf(result)
    assert.matches('2 ranks, one process, backend %a+, transport ' .. route.transport:gsub('%-', '%%-'), result.stdout)
    assert.matches('size +count +type +redop +root' .. (' +time +algbw +busbw +#wrong'):rep(2), result.stdout)
    assert.equal('1024 32768 1048576', column(rows, 1))
    assert.equal('1024 256 float32 sum -1', table.concat(rows[1], ' ', 1, 5))
    assert.equal('0 0 0 0 0 0', column(rows, 9) .. ' ' .. column(rows, 13))
    assert.equal(route.gpu, result.stdout:find('GPUs here') ~= nil)
  end)

  for _, collective in ipairs(collectives.all) do
    local flags = ' -b 3000 -e 3000 -n 1 -w 0 -d all'
      .. (collective.reduces and ' -o all' or '')
      .. ((collective.fromRoot or collective.toRoot) and ' -r 2' or '')

    local function expectCorrect(result)
      local rows = rowsOf(result)
      assert.equal(collective.reduces and 10 * 5 + 2 or 15, #rows)
      for _, row in ipairs(rows) do
        assert.equal(collective.only == 'inPlace' and 'N/A' or '0', row[9])
        assert.equal(collective.only == 'outOfPlace' and 'N/A' or '0', row[13])
      end
    end

    it('checks ' .. collective.name .. ' on every type and op in one process', function()
      expectCorrect(command('perf ' .. collective.name .. flags .. ' -g 3 -z 0'))
    end)

    it('checks ' .. collective.name .. ' with a process per rank, of which one prints', function()
      local result = command('run -n 3 bin/lua-nccl perf ' .. collective.name .. flags)
      expectCorrect(result)
      assert.matches('3 ranks, a process each', result.stdout)
    end)

    for _, variant in ipairs { ' -R 1', ' -G 2', ' -R 2 -G 2 -z 0' } do
      it('checks ' .. collective.name .. ' with' .. variant .. ', in one process and in several', function()
        expectCorrect(command('perf ' .. collective.name .. flags .. variant .. ' -g 3'))
        expectCorrect(command('run -n 3 bin/lua-nccl perf ' .. collective.name .. flags .. variant))
      end)
    end
  end

  it('rounds sizes to whole elements for each rank, and measures none twice', function()
    local rows = rowsOf(command('perf allGather -b 1 -e 64 -g 3 -n 1 -c 0'))
    assert.equal('12 24 60', column(rows, 1))
    assert.equal('1 2 5', column(rows, 2))
    assert.equal('N/A N/A N/A', column(rows, 9))
  end)

  it('writes JSON whose bandwidths follow from its times, and a plot', function()
    local json, svg = folder .. "/it's.json", folder .. '/a b.svg'
    shell.succeeded(command('perf allReduce -b 4K -e 16K -g 4 -d half -o max', { '--json', json, '--plot', svg }))
    local report = dkjson.decode(shell.read(json))
    assert.same({ 'allReduce', 4, 'host', 0 }, { report.collective, report.ranks, report.transport, report.wrong })
    assert.equal(3, #report.rows)
    for _, row in ipairs(report.rows) do
      assert.same({ 'float16', 'max', row.size }, { row.type, row.op, row.count * 2 })
      assert.near(1, row.inPlace.algbw * 1e3 * row.inPlace.time / row.size, 1e-9)
      assert.near(1.5, row.outOfPlace.busbw / row.outOfPlace.algbw, 1e-9)
    end
    assert.equal(2 * 2 * 3, select(2, shell.read(svg):gsub('<circle', '')))
    assert.matches('float16 max, in place', shell.read(svg))
  end)

  it('names registered tensors and plans in every output, and only if they were used', function()
    local json, svg = folder .. '/a.json', folder .. '/a.svg'
    local function outputs(flags)
      local result = command('perf allReduce -e 1K -g 2 -z 1 ' .. flags, { '--json', json, '--plot', svg }, true)
      local report = dkjson.decode(shell.read(json))
      return { shell.succeeded(result):match('timed calls, (.-); check'), report.registered, report.planRuns }
    end
    assert.same({ 'blocking' }, outputs('-R 0 -G 0'))
    assert.same({ 'blocking; registered tensors', true }, outputs('--local_register 1'))
    assert.same({ 'blocking, in a plan that is run once', nil, 1 }, outputs('--cudagraph 1'))
    assert.same({ 'blocking, in a plan that is run 3 times; registered tensors', true, 3 }, outputs('-R 2 -G 3'))
    assert.matches('run 3 times; registered tensors', shell.read(svg))
  end)

  it('times one plan of all the calls on registered tensors, and checks through another', function()
    local result = child.run(
      [[
        local nccl = require 'nccl'
        local allReduce, plan = nccl.allReduce, nccl.plan
        local calls, clock = 0, 0
        nccl.time = function() return clock end
        nccl.allReduce = function(inputs, outputs)
          assert(inputs[1]:isRegistered() and outputs[2]:isRegistered())
          calls = calls + 1
          allReduce(inputs, outputs)
        end
        nccl.plan = function(record)
          calls = 0
          local real, runs = plan(record), 0
          local size = calls
          return {
            run = function(_, async)
              runs, clock = runs + 1, clock + size * 7e-6
              real:run(async)
            end,
            free = function() io.stderr:write(size, 'x', runs, ' ') end,
          }
        end
        os.exit(require 'nccl.cli.main' { 'perf', 'allReduce', '-e', '1K', '-g', '2', '-n', '4', '-R', '2', '-G', '5' })
      ]],
      { cpu = true }
    )
    assert.equal('7.00', rowsOf(result)[1][6])
    assert.equal('4x6 1x1 4x6 1x1 ', result.stderr)
  end)

  it('takes every rank as the root with -r all, each with a line of its own', function()
    local rows = rowsOf(command('perf gather -b 3K -e 6K -g 3 -n 1 -r all', { '--plot', folder .. '/a.svg' }))
    assert.equal('1 1 2 2 3 3', column(rows, 5))
    assert.equal('0 0 0 0 0 0', column(rows, 9))
    assert.matches('float32, root 3, in place', shell.read(folder .. '/a.svg'))
  end)

  it('does not say that processes share a GPU just because each sees only one', function()
    shell.write(
      folder .. '/one_gpu.lua',
      [[
        require 'nccl'
        local core = require 'nccl.core'
        local system = core.system()
        system.backend, system.gpus = 'cuda', { { name = 'own' } }
        core.system = function() return system end
        os.exit(require 'nccl.cli.main' { 'perf', 'allReduce', '-e', '1K', '-n', '1' })
      ]]
    )
    local function output(hostId)
      local list = { child.interpreter, 'bin/lua-nccl', 'run', '-n', '2', folder .. '/one_gpu.lua' }
      local env = child.environment({ NCCL_HOSTID = hostId, NCCL_MULTI_RANK_GPU_ENABLE = false }, true)
      return shell.output(list, { env = env })
    end
    assert.not_matches('share a GPU', output(false))
    assert.matches('share a GPU', output('a'))
  end)

  it('counts the wrong elements of a faulty collective, and fails', function()
    local result = child.run(
      [[
        local nccl = require 'nccl'
        local allReduce = nccl.allReduce
        nccl.allReduce = function(inputs, outputs)
          allReduce(inputs, outputs)
          outputs[2]:narrow(1, 700, 3):fill(-1)
        end
        os.exit(require 'nccl.cli.main' { 'perf', 'allReduce', '-b', '8K', '-e', '8K', '-c', '2' })
      ]],
      { cpu = true }
    )
    assert.equal(1, result.status)
    assert.matches('Wrong elements +: 12 FAILED', result.stdout)
  end)

  it('takes a command line of nccl-tests with every flag at its default', function()
    local line = 'perf ./build/all_reduce_perf -t 1 -g 2 -b 1K -e 4K -i 1M -f 2 -o sum -d float -n 2 -w 1 -m 1 '
      .. '-N 1 -a 1 -I 0 -K 0 -p 0 -c 1 -z 0 -G 0 -C 0 -R 0 -D 0 -V 16 -S 0 -T 60 -M 0 -u 0 -J'
    assert.equal('1024 2048 4096', column(rowsOf(command(line, { folder .. '/out.json' })), 1))
    assert.equal(3, #dkjson.decode(shell.read(folder .. '/out.json')).rows)
  end)

  it('steps by -i, and repeats by -N', function()
    local rows = rowsOf(command('perf bcast -b 1K -e 4K -i 1.5K -N 2 -g 2 -n 1'))
    assert.equal('1024 2560 4096 1024 2560 4096', column(rows, 1))
  end)

  for _, start in ipairs { 'perf %s -g 3', 'run -n 3 interpreter bin/lua-nccl perf %s -a 3' } do
    for _, flags in ipairs { 'sendrecv_perf', 'sendrecv -m 2 -G 2', 'allGather -m 3 -u 1 -R 2 -z 2' } do
      it(('gets the right elements from ' .. start):format(flags), function()
        local line = start:format(flags):gsub('interpreter', child.interpreter) .. ' -b 96K -e 96K -n 2'
        local result = command(line)
        assert.matches('3 ranks.*Wrong elements +: 0 OK', shell.succeeded(result))
        assert.equal('98304', column(rowsOf(result), 1))
      end)
    end
  end

  it('refuses to measure one group where nccl-tests would measure several', function()
    local env = child.environment({ NCCL_TESTS_SPLIT = 'MOD 2' }, true)
    local result = shell.run({ child.interpreter, 'bin/lua-nccl', 'perf', 'reduce' }, { env = env })
    assert.same({ 1, '' }, { result.status, result.stdout })
    assert.matches('NCCL_TESTS_SPLIT.*one group', result.stderr)
  end)

  for line, message in pairs {
    ['allSum'] = "unknown collective 'allSum'",
    ['reduce -b 8X'] = "'8X' is not a size",
    ['reduce -b 2M -e 1M'] = '2 MiB is more than -e, 1 MiB',
    ['reduce -f 1'] = '-f must be a whole number from 2',
    ['reduce -n 1.5'] = "got '1.5'",
    ['reduce -d int16'] = 'int16 cannot be reduced by sum',
    ['reduce -d complex'] = "or all, got 'complex'",
    ['reduce -r last'] = '-r must be a whole number from 1',
    ['reduce -g 2 -r 3'] = '3 is not one of the ranks 1 to 2',
    ['reduce -R 3'] = '-R must be a whole number from 0 to 2',
    ['reduce -G once'] = '-G must be a whole number from 0',
    ['reduce -G 1 -n 65537'] = 'with -G it is at most 65536, not 65537',
    ['reduce -b 1 -e 1G -i 1'] = '1 B gives more than 1000000 sizes',
    ['reduce -N 0'] = '-N 0 is not supported',
    ['reduce -z 3'] = '-z 3 is not supported: no barrier',
    ['reduce -t 8'] = "-t (--nthreads) must be 1, got '8': a process drives",
    ['reduce --device_implementation 1'] = "NCCL's device API is not used",
    ['./build/hypercube_perf'] = 'cannot be measured: it is a pattern of sends',
  } do
    it('refuses ' .. line, function()
      local result = command('perf ' .. line)
      assert.same({ 1, '' }, { result.status, result.stdout })
      assert.matches(message, result.stderr, 1, true)
      assert.not_matches('traceback', result.stderr)
    end)
  end

  it('takes the same line for every collective, as nccl-tests does', function()
    local function firstRow(name)
      local result = command(('perf ./build/%s_perf_mpi -b 1K -e 1K -g 2 -o max -r 0'):format(name))
      assert.same({ 0, '' }, { result.status, result.stderr })
      return { result.stdout:match('\n +1024 +%d+ +float32 +(%S+) +(%S+)') }
    end
    assert.same({ 'max', '1' }, firstRow('reduce'))
    assert.same({ 'none', '-1' }, firstRow('all_gather'))
  end)

  it('refuses several devices for each process under a launcher', function()
    local result = command('run -n 2 bin/lua-nccl perf allReduce -g 2')
    assert.not_equal(0, result.status)
    assert.matches('each process has one device', result.stderr)
  end)

  it('refuses a file that it cannot write before it measures, and leaves the other as it was', function()
    local svg = folder .. '/missing/plot.svg'
    shell.write(folder .. '/old.json', 'kept')
    for _, name in ipairs { '/old.json', '/new.json' } do
      local result = command('perf allReduce', { '--json', folder .. name, '--plot', svg })
      assert.same({ 1, '' }, { result.status, result.stdout })
      assert.matches(svg, result.stderr, 1, true)
    end
    assert.equal('old.json', shell.output { 'ls', folder })
    assert.equal('kept', shell.read(folder .. '/old.json'))
  end)
end)

describe("perf's check", function()
  local world = { ranks = 3, devices = { 0, 0, 0 } }

  local function prepared(name, op)
    local call = { collective = collectives.find(name), count = 2000, data = pattern('int8', op, 3), op = op }
    local case = Case.new(world, Case.buffers(world, 'int8', 6000), call)
    case:prepare()
    return case
  end

  it('counts every element of outputs that were never written', function()
    assert.equal(3 * 6000, prepared('allToAll'):countWrong())
  end)

  it('notices ranks in the wrong order', function()
    local case = prepared('allGather')
    nccl.allGather({ case.inputs[3], case.inputs[2], case.inputs[1] }, case.outputs)
    assert.is_true(case:countWrong() > 3 * 3800)
  end)

  for _, op in ipairs { 'sum', 'prod', 'min', 'max', 'avg' } do
    it('notices a rank that is left out of ' .. op, function()
      local case = prepared('allReduce', op)
      case.inputs[3]:copy(case.inputs[2])
      case:caller(false)()
      assert.is_true(case:countWrong() > 1000)
    end)
  end

  it('keeps sums and products within int8 at any number of ranks', function()
    for _, op in ipairs { 'sum', 'prod' } do
      assert.is_true(pattern('float64', op, 300):slice(nil, 0, 251):max() < 127)
    end
  end)
end)

describe("perf's sizes", function()
  it('are read as people type them', function()
    local typed = { ['4096'] = 4096, ['8m'] = 8 * 2 ^ 20, ['64KiB'] = 65536, ['1.5G'] = 3 * 2 ^ 29, ['2KB'] = 2048 }
    for text, bytes in pairs(typed) do
      assert.equal(bytes, (sizes.parse(text)))
    end
    for _, text in ipairs { '', '0', '1.5', '1e3', '0x10', 'K', '8 M', '99999999999999999999' } do
      assert.is_nil((sizes.parse(text)))
    end
  end)
end)

describe("perf's plot", function()
  it('keeps text as text, and places a lone point at zero', function()
    local series = { { name = '</text>', points = { { 1024, 0 } } } }
    local svg =
      plot('a < b & c', '', { { title = '', series = series }, { title = '', series = series, logarithmic = true } })
    assert.matches('>a &lt; b &amp; c<', svg, 1, true)
    assert.matches('>&lt;/text&gt;<', svg, 1, true)
    assert.not_matches('nan', svg)
    assert.not_matches('inf', svg)
  end)
end)
