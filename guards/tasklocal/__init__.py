"""Guards, and how they make thread-local state belong to one async task.

A guard makes a `Hold` on some carriers (`holds`), which puts the task's own values in the context
variable `held`. A *step* is what a task runs between two suspensions. `stepping` swaps those values
in at the start of each step, and out at its end. `loop_hooks` makes the event loop call it. The
step that enters the first guard began unhooked, so `suspension` watches for its end.
"""
