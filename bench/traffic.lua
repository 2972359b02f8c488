-- Cycles through requests that were made beforehand, so that wrk does little work for each.
-- The arguments are the file of requests, the index of the first to send and, for one client, a file for latencies.

local ffi = require("ffi")
ffi.cdef([[
    typedef struct { long seconds; long nanoseconds; } bench_timespec;
    int clock_gettime(int clock, bench_timespec *time);
]])
local CLOCK_MONOTONIC = 1
local time = ffi.new("bench_timespec")
local requests, index = {}, 0

local function microseconds()
    ffi.C.clock_gettime(CLOCK_MONOTONIC, time)
    return tonumber(time.seconds) * 1e6 + tonumber(time.nanoseconds) / 1e3
end

local function next_request()
    index = index % #requests + 1
    return requests[index]
end

-- wrk's histogram adds made-up samples after each slow answer, so this script times each request itself.
-- wrk calls `request` just before it writes to the socket, and `response` as soon as the answer is complete.
local function time_each_request(log)
    local sent_at
    function request()
        local bytes = next_request()
        sent_at = microseconds()
        return bytes
    end
    function response(status)
        local elapsed = microseconds() - sent_at
        if status == 200 then
            log:write(elapsed, "\n")
        end
    end
end

function init(arguments)
    local file = assert(io.open(arguments[1], "rb"))
    for size in file:lines() do
        requests[#requests + 1] = file:read(tonumber(size))
    end
    file:close()
    index = tonumber(arguments[2]) % #requests
    request = next_request
    if arguments[3] then
        time_each_request(assert(io.open(arguments[3], "w")))
    end
    io.write(string.format("%d\n", os.clock() * 1e6))
end

function done(summary, latency)
    local e = summary.errors
    io.write(string.format("figures %d %d %d %d %d %d %d\n", summary.requests, e.status,
        e.connect + e.read + e.write + e.timeout, summary.duration, latency:percentile(50), latency:percentile(99),
        os.clock() * 1e6))
end
