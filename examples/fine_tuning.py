"""Three clinics fine-tune a pretrained sentence encoder, and the arbiter sees only the mean of their models.

    fedbus init tuning --parties arbiter:0,clinic:1,clinic:2,clinic:3
    fedbus run tuning -- python examples/fine_tuning.py

It needs torch and transformers, and downloads the model, about 90 MB, from the Hugging Face hub.

The encoder learns to put a patient's message next to the name of the desk that should answer it. The messages are made
up, from the templates below. The held-out ones have wordings and subjects that no clinic has trained on.

The job then runs again with `masked=False`, only to compare the results. That shows the arbiter each clinic's model, so
leave it out of a real job.
"""

import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import federation

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS, BATCH_SIZE, LEARNING_RATE = 2, 16, 0.01

TEMPLATES = {  # The last two of each desk are held out.
    "booking": [
        "When can I come in for the {}?",
        "Is there a free slot for the {} on Monday?",
        "Please put me down for the {}.",
        "I would like to arrange the {}.",
        "Could you fit me in for the {} this week?",
        "What is the earliest day for the {}?",
    ],
    "cancellation": [
        "I cannot make it to the {}.",
        "Please take me off the list for the {}.",
        "I no longer need the {}.",
        "Give my slot for the {} to someone else.",
        "I will be away, so do not expect me for the {}.",
        "I have decided against the {}.",
    ],
    "billing": [
        "How much do I owe for the {}?",
        "I was charged twice for the {}.",
        "Does my insurance cover the {}?",
        "Can I pay for the {} next month?",
        "The {} was dearer than you told me.",
        "I want my money back for the {}.",
    ],
    "results": [
        "What did the {} show?",
        "Has the doctor looked at my {} yet?",
        "Was everything normal in the {}?",
        "I am still waiting to hear about my {}.",
        "Did you find anything in the {}?",
        "Should I be worried after my {}?",
    ],
}
SUBJECTS = {
    "clinic:1": ["blood test", "allergy test"],
    "clinic:2": ["chest X-ray", "MRI scan", "ultrasound"],
    "clinic:3": ["eye exam", "hearing test", "skin check", "heart tracing"],
    "held out": ["biopsy", "CT scan", "urine test", "mammogram", "sleep study"],
}

tokenizer = AutoTokenizer.from_pretrained(MODEL)


def messages(subjects: list[str], wordings: slice) -> list[tuple[str, int]]:
    """Each with the number of its desk."""
    desks = enumerate(TEMPLATES.values())
    return [(text.format(subject), desk) for desk, texts in desks for text in texts[wordings] for subject in subjects]


def loss_and_accuracy(model: torch.nn.Module, rows: list[tuple[str, int]]) -> tuple[torch.Tensor, float]:
    texts, desks = [text for text, _ in rows], torch.tensor([desk for _, desk in rows])
    tokens = tokenizer([*texts, *TEMPLATES], padding=True, return_tensors="pt")
    vectors = functional.normalize((model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(dim=1))
    scores = 20 * vectors[: len(texts)] @ vectors[len(texts) :].T
    return functional.cross_entropy(scores, desks), (scores.argmax(dim=1) == desks).float().mean().item()


def train(model: torch.nn.Module, rows: list[tuple[str, int]], seed: int) -> None:
    torch.manual_seed(seed)  # So that both jobs have the same batches and dropout.
    optimizer = torch.optim.SGD(model.train().parameters(), LEARNING_RATE)
    for batch in torch.randperm(len(rows)).split(BATCH_SIZE):
        optimizer.zero_grad()
        loss, _ = loss_and_accuracy(model, [rows[index] for index in batch])
        loss.backward()
        optimizer.step()


@torch.no_grad()
def report(title: str, model: torch.nn.Module) -> None:
    loss, accuracy = loss_and_accuracy(model.eval(), messages(SUBJECTS["held out"], slice(-2, None)))
    print(f"{title}: held-out accuracy {accuracy:.1%}, loss {loss:.4f}", flush=True)


def play_clinic(fed: federation.Federation, job: str, masked: bool) -> None:
    (arbiter,) = fed.parties("arbiter")
    model, rows = AutoModel.from_pretrained(MODEL), messages(SUBJECTS[str(fed.party)], slice(-2))
    for number in range(1, ROUNDS + 1):
        (weights,) = fed.get(f"{job} model", number, arbiter)
        model.load_state_dict(weights)
        train(model, rows, seed=number)
        fed.contribute(model.state_dict(), f"{job} update", number, arbiter, weight=len(rows), masked=masked)


def play_arbiter(fed: federation.Federation, job: str, masked: bool) -> dict[str, torch.Tensor]:
    clinics, model = fed.parties("clinic"), AutoModel.from_pretrained(MODEL)
    report(f"{job}, before", model)
    for number in range(1, ROUNDS + 1):
        fed.remote(model.state_dict(), f"{job} model", number, clinics)
        model.load_state_dict(fed.aggregate(f"{job} update", number, clinics, masked=masked).mean)
        report(f"{job}, round {number}", model)
    return model.state_dict()


def main() -> None:
    with federation.join(fresh=True) as fed:  # It saves no checkpoint, so after a crash it starts over.
        play = play_arbiter if fed.party.role == "arbiter" else play_clinic
        masked = play(fed, "masked", masked=True)
        plain = play(fed, "plain", masked=False)  # Only for the comparison: the arbiter sees each update.
        if fed.party.role == "arbiter":
            difference = max((masked[key] - plain[key]).abs().max() for key in masked)
            print(f"the weights differ by at most {difference:.1e}")


if __name__ == "__main__":
    main()
