"""`llm.limit` on the real SDKs, async and blocking, against a server that answers as it is told."""

import base64
import gc
import gzip
import importlib
import json
from functools import partial

import pytest

from distlimit_async import (
    AnyOf,
    AsyncLimiter,
    Concurrency,
    Limiter,
    MemoryBackend,
    RateLimitExceeded,
)
from distlimit_async.integrations import llm
from distlimit_async.integrations._llm.estimate import Tokens
from distlimit_async.integrations._llm.meter import StreamMeter
from tests.web.clients import HOST, NO_CERTIFICATES
from tests.web.limiters import comes_to, done

LIMITS = dict.fromkeys(("requests", "tokens", "input", "output"), "10000/minute")
ASK = {"model": "m", "max_tokens": 500, "messages": [{"role": "user", "content": "four" * 100}]}
CHAT_USAGE = {"prompt_tokens": 90, "completion_tokens": 30, "total_tokens": 120}
USAGE = {"input_tokens": 90, "output_tokens": 30}
ESTIMATED, SETTLED = [1, 600, 100, 500], [1, 120, 90, 30]
MESSAGE = {"type": "message", "role": "assistant", "content": []}
RESPONSE = {"id": "r", "object": "response", "output": []}


def whole(body, status=200, **headers):
    return status, {"Content-Type": "application/json", **headers}, json.dumps(body).encode()


def as_events(*events):
    names = [f"event: {each['type']}\r\n" if "type" in each else "" for each in events]
    lines = (
        f"{name}data: {json.dumps(each)}\r\n\r\n" for name, each in zip(names, events, strict=True)
    )
    return "".join(lines).encode()


def stream(*events, **headers):
    return 200, {"Content-Type": "text/event-stream", **headers}, as_events(*events)


def chunk(text="", **more):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}}
    return {"object": "chat.completion.chunk", "choices": [choice], **more}


MESSAGE_EVENTS = [
    {"type": "message_start", "message": MESSAGE | {"usage": USAGE | {"output_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": "four" * 7},
    },
    {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 30}},
    {"type": "message_stop"},
]


class Sdks:
    """Makes limited clients of one kind, and hides whether they are async."""

    def __init__(self, kind, url, clock):
        self.is_async, self._url, self.clients = kind is AsyncLimiter, url, []
        self.limiter = kind(
            LIMITS | {"slot": Concurrency(1)}, MemoryBackend(clock=clock), name="llm", max_wait=0
        )

    def unlimited(self, name, **settings):
        sdk = importlib.import_module("anthropic" if name == "Anthropic" else "openai")
        http = sdk.DefaultAsyncHttpxClient if self.is_async else sdk.DefaultHttpxClient
        settings |= (
            {"azure_endpoint": self._url, "api_version": "1"}
            if "Azure" in name
            else {"base_url": self._url}
        )
        make = getattr(sdk, "Async" * self.is_async + name)
        http_client = http(verify=NO_CERTIFICATES, trust_env=False)
        self.clients.append(make(api_key="unused", http_client=http_client, **settings))
        return self.clients[-1]

    def __call__(self, name="OpenAI", **options):
        return llm.limit(self.unlimited(name), self.limiter, **options)

    async def used(self, key="m"):
        """Under each limit but that of slots, which must be free."""
        *rates, slots = [each.used for each in (await done(self.limiter.usage(key))).values()]
        return rates if not slots else "a slot is held"

    async def items(self, iterable):
        iterable = await done(iterable)
        return [each async for each in iterable] if self.is_async else [*iterable]

    async def within(self, manager, use):
        if self.is_async:
            async with manager as value:
                return await done(use(value))
        with manager as value:
            return await done(use(value))


@pytest.fixture(params=[AsyncLimiter, Limiter], ids=["async", "blocking"])
async def sdks(request, provider, clock):
    yield (sdks := Sdks(request.param, provider.url, clock))
    for client in sdks.clients:
        await done(client.close())


@pytest.mark.parametrize("name", ["OpenAI", "AzureOpenAI"])
async def test_a_chat_completion_is_settled_under_its_model(sdks, provider, name):
    provider.answer(whole({"choices": [], "usage": CHAT_USAGE}))
    assert (await done(sdks(name).chat.completions.create(**ASK))).usage.total_tokens == 120
    assert await sdks.used() == SETTLED


async def test_responses_embeddings_and_messages(sdks, provider):
    cached = {"cache_creation_input_tokens": 5, "cache_read_input_tokens": 4000}
    provider.answer(
        whole(RESPONSE | {"usage": USAGE}),
        whole({"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 8, "total_tokens": 8}}),
        whole(MESSAGE | {"usage": USAGE | cached}),
    )
    await done(sdks().responses.create(model="r", input="Hello"))
    await done(sdks().embeddings.create(model="e", input="Hello"))
    await done(sdks("Anthropic").messages.create(**ASK))
    assert [await sdks.used(key) for key in "rem"] == [SETTLED, [1, 8, 8, 0], [1, 125, 95, 30]]


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
@pytest.mark.parametrize(
    ("last", "used"), [({"usage": CHAT_USAGE}, SETTLED), ({}, [1, 107, 100, 7])]
)
async def test_a_chat_stream_costs_its_usage_or_else_what_it_sent(
    sdks, provider, last, used, encoding
):
    status, headers, body = stream(chunk("four" * 3), chunk("four" * 4), chunk(**last))
    body += b"data: [DONE]\n\n"
    body = gzip.compress(body) if encoding == "gzip" else body
    provider.answer((status, headers | {"Content-Encoding": encoding}, body))
    chunks = await sdks.items(sdks().chat.completions.create(**ASK, stream=True))
    assert "".join(each.choices[0].delta.content for each in chunks) == "four" * 7
    assert await sdks.used() == used
    assert json.loads(provider.bodies[0]) == ASK | {"stream": True}


async def test_each_stream_helper(sdks, provider):
    ends = {"type": "response.completed", "response": RESPONSE | {"usage": USAGE}}
    provider.answer(
        stream(chunk("Hi"), chunk(usage=CHAT_USAGE)),
        stream({"type": "response.created", "response": RESPONSE}, ends),
        stream(*MESSAGE_EVENTS),
    )
    await sdks.within(sdks().chat.completions.stream(**ASK | {"model": "c"}), sdks.items)
    await sdks.within(sdks().responses.stream(model="r", input="Hello"), sdks.items)
    helper = sdks("Anthropic").messages.stream(**ASK)
    assert await sdks.within(helper, lambda each: each.get_final_text()) == "four" * 7
    assert [await sdks.used(key) for key in "crm"] == [SETTLED] * 3


@pytest.mark.parametrize("name", ["OpenAI", "Anthropic"])
async def test_raw_responses_and_with_options(sdks, provider, name):
    client = sdks(name).with_options(timeout=20)
    other = client.with_options(http_client=sdks.unlimited(name)._client)
    calls = [
        each.messages if name == "Anthropic" else each.chat.completions for each in (client, other)
    ]
    provider.answer(*[whole(MESSAGE | {"usage": USAGE})] * 3)
    await done(calls[0].with_raw_response.create(**ASK))
    await sdks.within(calls[0].with_streaming_response.create(**ASK), lambda each: each.parse())
    await done(calls[1].create(**ASK))
    assert await sdks.used() == [3 * each for each in SETTLED]


async def test_a_stream_is_passed_on_as_it_comes_and_if_closed_costs_its_input(sdks, provider):
    provider.answer(stream(chunk("Hi")))
    provider.slow_paths.append("/chat/completions")
    events = await done(sdks().chat.completions.create(**ASK, stream=True))
    assert (await done(sdks.limiter.usage("m")))["tokens"].used == 600
    await done(events.close())
    provider.may_finish.set()
    assert await sdks.used() == [1, 100, 100, 0]


async def test_a_stream_that_is_cut_short_costs_what_it_has_sent(sdks, provider):
    provider.answer(stream(*MESSAGE_EVENTS[:3], **{"Content-Length": "9999"}))
    with pytest.raises(Exception, match=r"(?i)complete|connection"):
        await sdks.items(sdks("Anthropic").messages.create(**ASK, stream=True))
    await comes_to([1, 97, 90, 7], sdks.used)


@pytest.mark.parametrize(
    ("name", "event", "pause"),
    [
        ("Anthropic", {"type": "error", "error": {"type": "overloaded_error"}}, 1),
        ("Anthropic", {"type": "error", "error": {"type": "api_error"}}, 0),
        ("OpenAI", {"error": {"type": "tokens", "code": "rate_limit_exceeded"}}, 1),
    ],
)
async def test_a_refusal_inside_a_stream_pauses(sdks, provider, name, event, pause):
    client = sdks(name)
    provider.answer(stream(event))
    create = (client.messages if name == "Anthropic" else client.chat.completions).create
    with pytest.raises(Exception) as caught:
        await sdks.items(create(**ASK, stream=True))
    assert type(caught.value).__module__.startswith(name.lower())
    assert (await done(sdks.limiter.peek("m", cost=0))).retry_after == pause


@pytest.mark.parametrize("name", ["OpenAI", "Anthropic"])
async def test_our_errors_come_as_themselves_and_are_not_retried(sdks, provider, name):
    asked = []
    client = sdks(name, key=lambda request: asked.append(request) or "m").with_options(
        max_retries=3
    )
    await done(sdks.limiter.block("m", 30))
    with pytest.raises(RateLimitExceeded) as caught:
        await done(
            (client.messages if name == "Anthropic" else client.chat.completions).create(**ASK)
        )
    assert (type(caught.value), caught.value.retry_after, len(asked)) == (RateLimitExceeded, 30, 1)


@pytest.mark.parametrize(
    ("headers", "tokens"), [({}, 0), ({"x-ratelimit-remaining-tokens": "9400"}, 600)]
)
async def test_an_error_costs_no_tokens_unless_the_headers_say_so(sdks, provider, headers, tokens):
    provider.answer(whole({"error": {}}, 400, **headers))
    with pytest.raises(Exception, match="400"):
        await done(sdks().chat.completions.create(**ASK))
    assert await sdks.used() == [1, tokens, 0, 0]


@pytest.mark.parametrize(
    "header", ["x-ratelimit-remaining-tokens", "x-ratelimit-remaining-tokens-minute"]
)
async def test_the_count_is_never_below_what_the_provider_holds(sdks, provider, header):
    provider.answer(stream(chunk(usage=CHAT_USAGE), **{header: "9400"}))
    await sdks.items(sdks().chat.completions.create(**ASK, stream=True))
    assert await sdks.used() == [1, 600, 90, 30]


@pytest.mark.parametrize("usage", [None, "many", {"prompt_tokens": -1}, {"prompt_tokens": "9"}])
async def test_a_reply_that_is_not_understood_keeps_its_estimate(sdks, provider, usage):
    provider.answer(whole({"id": "theirs", "usage": usage}))
    assert (await done(sdks().chat.completions.create(**ASK))).id == "theirs"
    assert await sdks.used() == ESTIMATED


async def test_requests_that_run_no_model_cost_no_tokens(sdks, provider):
    provider.answer(whole({"data": [], "usage": USAGE}), whole({"input_tokens": 100}))
    await done(sdks().models.retrieve("m"))
    await done(sdks("Anthropic").messages.count_tokens(model="m", messages=ASK["messages"]))
    assert await sdks.used(HOST) == await sdks.used() == [1, 0, 0, 0]


async def test_attachments_are_not_text_and_no_estimate_is_too_large(sdks, provider):
    data = base64.b64encode(bytes(300_000)).decode()
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "document", "source": {"type": "base64", "data": data}},
        {"type": "text", "text": "four" * 10},
    ]
    provider.answer(whole({}))
    messages = [{"role": "user", "content": content}]
    await done(sdks().chat.completions.create(model="m", messages=messages, max_tokens=64_000))
    assert await sdks.used() == [1, 10_000, 2010, 10_000]


async def test_the_original_stays_unlimited_and_open_and_twice_charges_once(sdks, provider):
    make = getattr(importlib.import_module("openai"), "Async" * sdks.is_async + "OpenAI")
    original = make(api_key="unused", base_url=provider.url)  # Its HTTP client closes if dropped.
    twice = llm.limit(llm.limit(original, sdks.limiter), sdks.limiter)
    provider.answer(*[whole({"usage": CHAT_USAGE})] * 2)
    assert isinstance(twice, make)
    await done(twice.chat.completions.create(**ASK))
    del twice
    gc.collect()
    await done(original.chat.completions.create(**ASK))
    await done(original.close())
    assert await sdks.used() == SETTLED


async def test_limiters_with_other_limits_add_up(sdks, provider):
    kind = type(sdks.limiter)
    others = kind({"requests": Concurrency(9), "output": "900/day"}), kind("9/day")
    client = llm.limit(llm.limit(sdks(), others[0]), others[1])
    provider.answer(stream(chunk(usage=CHAT_USAGE), **{"x-ratelimit-remaining-requests": "8"}))
    sdks.limiter.update({"requests": "9/minute"})
    await sdks.items(client.chat.completions.create(**ASK, stream=True))
    usages = [await done(each.usage("m")) for each in others]
    assert [[each.used for each in usage.values()] for usage in usages] == [[0, 30], [1]]
    assert await sdks.used() == SETTLED


async def test_mistakes_show_at_once(sdks):
    wrong = Limiter("1/s") if sdks.is_async else AsyncLimiter("1/s")
    for call, message in [
        (partial(llm.limit, sdks.unlimited("OpenAI"), wrong), "needs an? "),
        (partial(llm.limit, sdks.unlimited("OpenAI").chat, sdks.limiter), "client must be"),
        (partial(sdks, follow={"tpm": "tokens"}), "follow names 'tpm'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_stream_may_be_cut_into_chunks_anywhere():
    new_decoder = importlib.import_module("anthropic._streaming").SSEDecoder
    body = as_events(*MESSAGE_EVENTS)
    for size in range(1, 40):
        meter = StreamMeter(new_decoder(), Tokens(100, 500))
        for start in range(0, len(body), size):
            meter.feed(body[start : start + size])
        assert meter.tokens() == Tokens(90, 30)


def told(name, size, remaining, reset, start="x-ratelimit"):
    fields = {"limit": size, "remaining": remaining, "reset": reset}
    if start == "x-ratelimit":
        return {f"{start}-{field}-{name}": str(value) for field, value in fields.items()}
    return {f"{start}-{name}-{field}": str(value) for field, value in fields.items()}


async def capacities(client, model="m"):
    return [each.capacity for each in (await done(client.limiter.usage(model))).values()]


async def test_with_a_backend_the_amounts_are_the_providers(sdks, provider, clock):
    backend = sdks.limiter.backend
    one, two = (llm.limit(sdks.unlimited("OpenAI"), backend, max_wait=0) for _ in range(2))
    headers = told("requests", 3, 2, "20s") | told("tokens", 9000, 8400, "4s")
    provider.answer(*[whole({"choices": [], "usage": CHAT_USAGE}, **headers)] * 3)
    for client in one, two, one:
        await done(client.chat.completions.create(**ASK))
    assert await capacities(two) == [3, 9000, None, None, None]
    assert await capacities(two, "another model") == [None, None, None, None, 60_000]
    with pytest.raises(RateLimitExceeded) as refusal:
        await done(two.chat.completions.create(**ASK))
    assert (refusal.value.decision.limit_name, refusal.value.retry_after) == ("requests", 20)

    clock.advance(60)
    await done(one.limiter.scale(0.5))
    provider.answer(whole({"choices": []}, **told("requests", 500, 499, "120ms")))
    await done(one.chat.completions.create(**ASK))
    assert await capacities(two) == [250, 4500, None, None, None]


async def test_anthropics_amounts_and_one_that_is_for_a_day(sdks, provider):
    client = llm.limit(sdks.unlimited("Anthropic"), sdks.limiter.backend)
    headers = told("input-tokens", 30_000, 30_000, "1", "anthropic-ratelimit")
    headers |= told("output-tokens", 8000, 7000, "8", "anthropic-ratelimit")
    provider.answer(
        whole(MESSAGE | {"usage": USAGE}, **headers, **told("requests", 14_400, 14_370, "3m"))
    )
    await done(client.messages.create(**ASK))
    assert await capacities(client) == [None, None, 30_000, 8000, None]


async def test_a_provider_that_tells_of_no_limits_has_its_rate_learned(sdks, provider):
    client = llm.limit(sdks.unlimited("OpenAI"), sdks.limiter.backend).with_options(max_retries=0)
    provider.answer(whole({"error": {}}, 429))
    with pytest.raises(importlib.import_module("openai").RateLimitError):
        await done(client.chat.completions.create(**ASK))
    assert (await done(client.limiter.usage("m")))["pace"].rate == 9


async def test_a_limit_that_the_provider_lowers_leaves_no_debt(sdks, provider, clock):
    client = llm.limit(sdks.unlimited("OpenAI"), sdks.limiter.backend, max_wait=0)
    reply, spent = {"choices": [], "usage": CHAT_USAGE}, told("tokens", 120_000, 5000, "57s")
    provider.answer(
        whole(reply, **spent),
        stream(chunk(usage=CHAT_USAGE), **spent),
        whole(reply, **told("tokens", 30_000, 0, "60s")),
    )
    await done(client.chat.completions.create(**ASK))
    under_way = await done(client.chat.completions.create(**ASK, stream=True))
    await done(client.chat.completions.create(**ASK))
    await sdks.items(under_way)
    decision = await done(client.limiter.peek("m", cost={"tokens": 1000}))
    assert decision.limits["tokens"].capacity == 30_000
    assert decision.retry_after <= 2  # in which 1,000 refill


async def test_each_azure_deployment_has_its_own_count(sdks, provider):
    provider.answer(*[whole({"choices": [], "usage": CHAT_USAGE})] * 2)
    for name in "east", "west":
        client = llm.limit(sdks.unlimited("AzureOpenAI", azure_deployment=name), sdks.limiter)
        await done(client.chat.completions.create(**ASK))
    assert [await sdks.used(key) for key in ("east", "west")] == [SETTLED] * 2


@pytest.mark.parametrize("option", ["api_key", "base_url", "timeout"])
async def test_a_copy_for_another_account_has_that_ones_counts(sdks, provider, option):
    values = {"api_key": "another", "base_url": f"{provider.url}/other", "timeout": 60}
    first = llm.limit(sdks.unlimited("OpenAI"), sdks.limiter.backend, max_wait=0)
    await done(first.limiter.block("m", 60))
    provider.answer(whole({"choices": []}))
    second = first.with_options(**{option: values[option]})
    if option == "timeout":
        with pytest.raises(RateLimitExceeded):
            await done(second.chat.completions.create(**ASK))
    else:
        assert (await done(second.chat.completions.create(**ASK))).choices == []


@pytest.mark.parametrize("by", ["limiter", "backend"])
async def test_limited_again_it_goes_by_the_later_options_alone(sdks, provider, by):
    source = sdks.limiter if by == "limiter" else sdks.limiter.backend
    client = llm.limit(llm.limit(sdks.unlimited("OpenAI"), source, key="old"), source, key="new")
    provider.answer(whole({"choices": [], "usage": CHAT_USAGE}))
    await done(client.with_options(timeout=60).chat.completions.create(**ASK))
    used = [(await done(client.limiter.usage(key)))["requests"].used for key in ("old", "new")]
    assert used == [0, 1]


async def test_limits_count_tokens_however_their_names_are_spelt(sdks, provider):
    expected = {"TPM": 120, "daily_tokens": 120, "input-tokens": 90, "otpm": 30, "rpm": 1}
    limiter = sdks.limiter.with_limits(dict.fromkeys(expected, "10000/minute"))
    provider.answer(whole({"choices": [], "usage": CHAT_USAGE}))
    await done(llm.limit(sdks.unlimited("OpenAI"), limiter).chat.completions.create(**ASK))
    assert {name: u.used for name, u in (await done(limiter.usage("m"))).items()} == expected


async def test_mistakes_say_what_to_pass(sdks):
    with pytest.raises(TypeError, match="backend_from_url"):
        llm.limit(sdks.unlimited("OpenAI"), "redis://localhost")
    with pytest.raises(TypeError, match="then call the client that its permit's key names"):
        sdks(key=AnyOf("east", "west"))
