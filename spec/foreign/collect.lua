-- Collects until what a finalizer lets go, and what that in turn held, has gone too.
return function()
  for _ = 1, 3 do
    collectgarbage()
  end
end
