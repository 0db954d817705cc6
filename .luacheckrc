-- The code runs on every Lua, and asks for what only some have before it uses it.
std = 'max'
max_line_length = 120

files['spec'] = { std = '+busted' }
files['lua/nccl/meta'] = { unused = false, max_line_length = false }
files['bench'] = { std = 'luajit' }
files['*.rockspec'] = { std = '+rockspec' }
