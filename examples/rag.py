"""Answers a question about Treadle from its own docs: embed, rerank, then generate.

python examples/rag.py "Which route tells a load balancer that the server is healthy?"
"""

import argparse
import re
from pathlib import Path

import numpy as np

from treadle import Engine

DOCS = Path(__file__).parent.parent / "docs"
PASSAGE_CHARS = 700  # about the 256 tokens that the embedder reads


def read_passages(folder):
    """Runs of whole lines, each under the name of its page and section."""
    for page in sorted(folder.glob("*.md")):
        for section in re.split(r"^#{1,3} ", page.read_text(encoding="utf-8"), flags=re.M):
            heading, *lines = section.split("\n")
            text = ""
            for line in filter(None, lines):
                if text and len(text + line) > PASSAGE_CHARS:
                    yield f"{page.name}, {heading}:{text}"
                    text = ""
                text += f"\n{line}"
            if text:
                yield f"{page.name}, {heading}:{text}"


def nearest(model, question, passages, count):
    with Engine(model) as engine:
        results = engine.encode([question, *passages], truncate=True, normalize=True)
    vectors = np.array([result["embedding"] for result in results])
    return [passages[index] for index in np.argsort(vectors[1:] @ -vectors[0])[:count]]


def best(model, question, passages, count):
    with Engine(model) as engine:
        reply = engine.rerank(question, passages, top_n=count, truncate=True)
    return [result["document"]["text"] for result in reply["results"]]


def answer(model, question, passages):
    notes = "\n\n".join(passages)
    messages = [{"role": "user", "content": f"{notes}\n\nAnswer from these notes: {question}"}]
    with Engine(model, context_length=4096) as engine:
        reply = engine.chat(messages, max_tokens=64, temperature=0)
    return reply["choices"][0]["message"]["content"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("--docs", type=Path, default=DOCS, help="a folder of Markdown files")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    if not (passages := list(read_passages(args.docs))):
        parser.error(f"{args.docs} has no Markdown text")

    candidates = nearest(args.embedder, args.question, passages, 20)
    sources = best(args.reranker, args.question, candidates, 3)
    print(answer(args.model, args.question, sources))
    print("\nSources:", *(source.split(":\n")[0] for source in sources), sep="\n  ")
