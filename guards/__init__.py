"""What state a task has: snapshots, carriers, guards and the per-thread registry."""

from towline.guards import integrations

integrations.register()
