-- The script for wrk, which wrk.py runs with one thread. It checks every answer.
--
-- Arguments: the body to send, the body to expect, and for a load that is drained, the number of
-- connections, the longest pause in milliseconds and a file whose existence ends the load.

local FOR_EVER = 3600 * 1000
local thread

function setup(started)
  thread = started
end

local function say(word)
  io.write(word, "\n")
  io.flush()
end

local expected, has_answer
wrong, parked = 0, 0

function init(args)
  wrk.method, wrk.body, expected = "POST", args[1], args[2]
  local connections, longest_pause, ending = tonumber(args[3]), tonumber(args[4]), args[5]
  if not ending then
    return
  end
  -- A connection is parked between two requests, so one that never is has lost its request.
  function delay()
    local file = io.open(ending)
    if not file then
      return math.random(0, longest_pause)
    end
    file:close()
    parked = parked + 1
    if parked == connections then
      say("drained")
    end
    return FOR_EVER
  end
end

function response(status, headers, body)
  if status ~= 200 or body ~= expected then
    wrong = wrong + 1
  end
  if not has_answer then
    has_answer = true
    say("answered")
  end
end

function done(summary, latency)
  local errors = summary.errors
  local broken = errors.connect + errors.read + errors.write + errors.timeout
  say(table.concat({
    "figures:", summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    thread:get("wrong") + broken, thread:get("parked"),
  }, " "))
end
