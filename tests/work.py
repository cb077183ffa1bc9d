"""Counts work in function calls, which unlike time is the same on a busy machine."""

import cProfile


def calls(function):
    with cProfile.Profile() as profile:
        function()
    return sum(entry.callcount for entry in profile.getstats())
