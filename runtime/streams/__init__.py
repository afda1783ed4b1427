"""Streams and pipelines: a source, the stages that its items pass through, and their reader."""
