"""Fine-tune a pretrained DistilBERT against attacks on its word embeddings.

The first run downloads the model (about 270 MB) from the Hugging Face Hub. The reviews are made
from a few model-labelled words, and the held-out ones differ only in their topics. That is enough
to show the method, and is no benchmark.
"""

import torch
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gradgrad as gg

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EPSILON = 0.15  # The L2 norm of the move, over all the word embeddings of one review.

FRAMES = ["the {} was {}", "i found the {} {}", "honestly, this {} is {}", "the {} seemed {} to me"]
VERDICTS = [
    ["poor", "dreadful", "dull", "overpriced", "shabby", "mediocre", "annoying", "useless"],
    ["good", "superb", "charming", "reliable", "pleasant", "decent", "elegant", "helpful"],
]
SEEN = ["kettle", "hotel", "soup", "app", "jacket", "novel", "camera", "museum", "lamp", "tent"]
UNSEEN = ["printer", "garden", "concert", "mattress", "bakery", "course"]


def reviews(tokenizer, topics, count):
    labels = [i % 2 for i in range(count)]
    texts = [choice(FRAMES).format(choice(topics), choice(VERDICTS[label])) for label in labels]
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    return dict(batch, labels=torch.tensor(labels))


def choice(items):
    return items[torch.randint(len(items), ())]


def clean_and_attacked(model, batch, steps):
    return gg.losses.adversarial(
        lambda: model(**batch).loss,
        model.get_input_embeddings(),
        EPSILON,
        steps=steps,
        mask=batch["attention_mask"],
    )


def measure(model, batch):
    """The attack has more steps here than in training."""
    with torch.no_grad():
        return [loss.item() for loss in clean_and_attacked(model.eval(), batch, steps=5)]


def fine_tune(name, tokenizer, steps, method):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(name).train()
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for _ in trange(steps, desc=method):
        batch = reviews(tokenizer, SEEN, 8)
        if method == "adversarial":
            loss = sum(clean_and_attacked(model, batch, steps=2))
        else:
            loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


def main(name=MODEL, steps=30):
    """`name` is a model on the Hub, or a folder that holds one."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    unseen = reviews(tokenizer, UNSEEN, 32)
    results = {"before": measure(AutoModelForSequenceClassification.from_pretrained(name), unseen)}
    for method in ("plain", "adversarial"):
        model = fine_tune(name, tokenizer, steps, method)
        results[f"after {method} tuning"] = measure(model, unseen)
    print(f"Cross-entropy on {len(unseen['labels'])} held-out reviews:")
    for when, (clean, attacked) in results.items():
        print(f"{when:24} clean {clean:.4f}, under attack {attacked:.4f}")
    return results


if __name__ == "__main__":
    main()
