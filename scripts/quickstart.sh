#!/usr/bin/env bash
# Fine-tunes SmolLM2-135M, then loads the adapter in new processes and compares it with the base model.
set -euo pipefail
source "$(dirname "$0")/setup.sh" train
adapter=outputs/quickstart-$(date +%Y%m%d-%H%M%S)
prompt="Hello, Wanda speaking. May we have a table outside for six on Friday at 8pm? =>"

loraxs train --config configs/quickstart.yaml --output_dir "$adapter"
{
  echo -e "\nHeld-out loss before (base) and after (eval):"
  loraxs evaluate --adapter "$adapter" --dataset configs/data/bookings_validation.jsonl --compare_with_base
  echo -e "\n$prompt"
  loraxs generate --adapter "$adapter" --prompt "$prompt" --max_new_tokens 24 --compare_with_base
  echo
  loraxs inspect --adapter "$adapter" --model_name_or_path HuggingFaceTB/SmolLM2-135M --summary
} >"$adapter/report.txt"
cat "$adapter/report.txt"
echo -e "\nThe adapter is in $adapter"
