"""Many chat completions streamed at once, from the tiny model on one CPU worker."""

import argparse
import asyncio
import statistics
import time

import openai

from tests.benchmarks.harness import private_stack, report

TOKENS = 64


async def stream(client, number):
    began, first, text = time.perf_counter(), None, ""
    chunks = await client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": f"Question {number}"}],
        max_tokens=TOKENS,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    opened = time.perf_counter()
    async for chunk in chunks:
        text += chunk.choices[0].delta.content or ""
        if text and first is None:
            first = time.perf_counter() - began
    job_id = int(chunk.id.rpartition("-")[2])
    return {"id": job_id, "text": text, "first": first, "span": (opened, time.perf_counter())}


async def stream_all(stack, count):
    async with openai.AsyncOpenAI(
        base_url=f"{stack.url}/v1",
        api_key=stack.key,
        max_retries=0,
        timeout=600,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    ) as client:
        streams = (stream(client, number) for number in range(count))
        return await asyncio.gather(*streams, return_exceptions=True)


def main():
    from appliance.models import Job

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    count = parser.parse_args().streams
    with private_stack() as stack:
        stack.start_worker("main")
        stack.api.add_model("tiny", max_running_requests=count)
        began = time.perf_counter()
        ends = asyncio.run(stream_all(stack, count))
        seconds = time.perf_counter() - began
        stored = dict(Job.objects.values_list("id", "text"))
    finished = [end for end in ends if isinstance(end, dict)]
    spans = [end["span"] for end in finished]
    report(
        {
            "streams": count,
            "finished": len(finished),
            "equal_to_the_stored_answer": sum(end["text"] == stored[end["id"]] for end in finished),
            "most_open_at_once": max(sum(a <= at < b for a, b in spans) for at, _ in spans),
            "median_seconds_to_first_text": statistics.median(e["first"] or 0 for e in finished),
            "seconds": seconds,
            "errors": sorted({repr(end) for end in ends if not isinstance(end, dict)}),
        }
    )


if __name__ == "__main__":
    main()
