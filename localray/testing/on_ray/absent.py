"""The faults and conditions that need localray's runtime. They can be imported, but not called."""

from functools import partial

from localray.core.additions import refuse

delay_messages = partial(refuse, "testing.delay_messages")
kill_worker = partial(refuse, "testing.kill_worker")
lose_object = partial(refuse, "testing.lose_object")
wait_until_dead = partial(refuse, "testing.wait_until_dead")
wait_until_running = partial(refuse, "testing.wait_until_running")
