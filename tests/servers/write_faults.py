"""Ways in which a write goes wrong between sync and a `Loopback` that stands for Kitaru."""

import itertools

from loopback import HANG_UP


def writes(server):
    return [request for request in server.requests if request.method != "GET"]


def at_write(server, nth, act):
    """Let `act` see the nth write from here on, and answer it unless it returns None."""
    numbers = itertools.count(1)
    server.hooks.append(lambda request: act(request) if request.method != "GET" and next(numbers) == nth else None)


def at_each_write(server, act):
    """Like `at_write`, for the first try of every write."""
    tried = {}

    def hook(request):
        is_first_try = request.method != "GET" and tried.setdefault((request.path, request.body), request) is request
        return act(request) if is_first_try else None

    server.hooks.append(hook)


def reject(server, route, word, answer):
    """Give this answer to each write to a route that holds this word."""
    server.hooks.append(lambda request: answer if request.path.endswith(route) and word in request.body else None)


def lose_request(server):
    return lambda request: HANG_UP


def lose_answer(server):
    def act(request):
        with server.lock:
            server.route(request)
        return HANG_UP

    return act


def cut_off_after(server, count):
    """Take this many more writes and no other, which to Kitaru is a client that was killed."""
    numbers = itertools.count(1)
    server.hooks.append(lambda request: HANG_UP if request.method != "GET" and next(numbers) > count else None)


LOSSES = {"before Kitaru acted": lose_request, "after Kitaru acted": lose_answer}
