"""Train an image classifier on drawn stripes, and save it as a compact file.

python examples/image_classifier.py [MODEL] [FOLDER]
"""

import sys

import torch
from peft import AutoPeftModel, get_peft_model
from transformers import AutoModelForImageClassification, Trainer, TrainingArguments

from peft_loraxs import LoraXSConfig, export_compact

CLASSES = ["horizontal", "vertical"]


def draw_stripes(label: int, size: int) -> torch.Tensor:
    rows = (torch.arange(size) // (size // 8) % 2).float().expand(3, size, size)
    return (rows if CLASSES[label] == "vertical" else rows.mT) + 0.1 * torch.randn(3, size, size)


def main(model_name: str = "google/vit-base-patch16-224", directory: str = "outputs/image") -> None:
    base = AutoModelForImageClassification.from_pretrained(model_name)
    # PEFT has no task type for images, so name the head. `labels` gives the adapter's copy of it our classes.
    model = get_peft_model(base, LoraXSConfig(r=8, modules_to_save=["classifier"], labels=CLASSES))

    size = base.config.image_size
    data = [{"pixel_values": draw_stripes(label, size), "labels": label} for label in (0, 1) * 20]
    args = TrainingArguments(directory, num_train_epochs=1, per_device_train_batch_size=2, save_strategy="no")
    trainer = Trainer(model, args, train_dataset=data)
    trainer.train()
    export_compact(model, directory, bits=4)

    loaded = AutoPeftModel.from_pretrained(directory)
    logits = loaded(pixel_values=torch.stack([draw_stripes(0, size), draw_stripes(1, size)])).logits
    print(*(loaded.config.id2label[index] for index in logits.argmax(1).tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
