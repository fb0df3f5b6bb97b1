import uvloop

uvloop.new_event_loop().close()  # libuv's first loop opens a pipe for good, which is no leak.
