"""Train a text classifier, save the adapter, and use it through `pipeline`.

python examples/text_classifier.py [MODEL] [FOLDER]
"""

import sys

from peft import get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, pipeline

from peft_loraxs import LoraXSConfig

TEXTS = {
    "billing": ["I was charged twice.", "Where is my invoice?"],
    "delivery": ["My parcel is late.", "It went to the wrong address."],
    "account": ["I forgot my password.", "Please change my email."],
}


def main(model_name: str = "sentence-transformers/all-MiniLM-L6-v2", directory: str = "outputs/text") -> None:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    base = AutoModelForSequenceClassification.from_pretrained(model_name, id2label=dict(enumerate(TEXTS)))
    model = get_peft_model(base, LoraXSConfig(r=16, task_type="SEQ_CLS"))  # the head is trained and saved too

    data = [{**tokenizer(text), "labels": label} for label, texts in enumerate(TEXTS.values()) for text in texts]
    args = TrainingArguments(directory, max_steps=60, save_strategy="no")
    trainer = Trainer(model, args, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    print(pipeline("text-classification", directory)("My parcel is late.")[0]["label"])


if __name__ == "__main__":
    main(*sys.argv[1:])
