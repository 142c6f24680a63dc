"""Keeps torch's compile cache from serving a graph that calls another release's private ops."""

from torch._inductor import config

from .. import __version__

# Inductor's options are part of every key, and this one is for the versions of called code.
config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | {
    "fusewise": __version__
}
