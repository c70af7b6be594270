"""Print the table of docs/analysis.md, which compares a BPE of ours with GPT-2's on ten sentences."""

import argparse

from huggingface_hub import hf_hub_download

import bese
from bese.display import Table, visible
from bese.workflows.demo import EMBEDDED_CORPUS

VOCAB_SIZE = 8192
SENTENCES = [
    "The Congress must strengthen our economy.",
    "She walked her dog along the river at dusk.",
    "Mitochondria synthesize adenosine triphosphate.",
    "It cost $1,234.56 on 2024-03-15.",
    "def area(r):\n    return 3.14 * r ** 2",
    "See https://example.org/a?id=7 for more.",
    "lol that's sooo gooood 😂",
    "STOP SHOUTING, PLEASE!",
    "Die Straße führt über die Brücke.",
    "今日は天気がいいです。",
]


def show_tokens(tokenizer: bese.Tokenizer, text: str) -> str:
    return "·".join(visible(tokenizer.vocab[token]) for token in tokenizer.encode(text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", nargs="?", help="A tokenizer file. Default: train one on the demo's corpus.")
    parser.add_argument("gpt2", nargs="?", help="GPT-2's tokenizer.json. Default: download it.")
    files = parser.parse_args()
    ours = bese.load(files.ours) if files.ours else bese.train(EMBEDDED_CORPUS, VOCAB_SIZE)
    gpt2 = bese.load(files.gpt2 or hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    rows = []
    for number, text in enumerate(SENTENCES, 1):
        row = [str(number)]
        for tokenizer in ours, gpt2:
            row += [str(len(tokenizer.encode(text))), show_tokens(tokenizer, text)]
        rows.append(row)
    print(Table(["", "tokens", "ours", "tokens", "GPT-2"], rows).to_markdown())
    totals = [sum(len(tokenizer.encode(text)) for text in SENTENCES) for tokenizer in (ours, gpt2)]
    print(f"\nIn all: {totals[0]} tokens against {totals[1]}, {totals[0] / totals[1] - 1:+.0%}.")
    print(f"Our ids for sentence 1, read by GPT-2: {gpt2.decode(ours.encode(SENTENCES[0]))!r}")


if __name__ == "__main__":
    main()
