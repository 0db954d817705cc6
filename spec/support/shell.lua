-- Commands, files and temporary folders for specs.
local shell = {}

--- `text` as one word of a shell command.
function shell.quote(text)
  return "'" .. tostring(text):gsub("'", "'\\''") .. "'"
end

--- A list of words as a shell command.
function shell.join(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = shell.quote(word)
  end
  return table.concat(quoted, ' ')
end

function shell.read(path)
  local file = assert(io.open(path, 'rb'))
  local text = file:read('*a')
  file:close()
  return text
end

function shell.write(path, text)
  local file = assert(io.open(path, 'wb'))
  assert(file:write(text))
  assert(file:close())
end

--- Runs a list of words and returns `{status=, stdout=, stderr=}`. Options: `env` (a value of false
--- unsets the variable), `cwd`, and `timeout` in seconds (60), after which the status is 124.
--- A signal gives 128 plus its number.
function shell.run(words, options)
  options = options or {}
  local command, settings = { 'timeout', '-k', '2', options.timeout or 60, 'env' }, {}
  for name, value in pairs(options.env or {}) do
    if value then
      settings[#settings + 1] = name .. '=' .. value
    else
      command[#command + 1] = '--unset=' .. name
    end
  end
  local out, err = os.tmpname(), os.tmpname()
  local pipe = assert(
    io.popen(
      ('{ cd %s && %s %s %s; } </dev/null >%s 2>%s; echo $?'):format(
        shell.quote(options.cwd or '.'),
        shell.join(command),
        shell.join(settings),
        shell.join(words),
        shell.quote(out),
        shell.quote(err)
      )
    )
  )
  local status = tonumber(pipe:read('*a'))
  pipe:close()
  local result = { status = status, stdout = shell.read(out), stderr = shell.read(err) }
  os.remove(out)
  os.remove(err)
  return result
end

--- The standard output of a result, without its last newline. Raises unless the status is 0.
function shell.succeeded(result)
  if result.status ~= 0 then
    error(('exit status %s\n%s%s'):format(tostring(result.status), result.stdout, result.stderr), 2)
  end
  return (result.stdout:gsub('\n$', ''))
end

--- The standard output of a command that must succeed.
function shell.output(words, options)
  return shell.succeeded(shell.run(words, options))
end

--- A new, empty folder, and the function that removes it.
function shell.folder()
  local path = shell.output { 'mktemp', '-d' }
  return path, function()
    shell.output { 'rm', '-rf', '--', path }
  end
end

return shell
