import type { BatchState } from '../../api/internal/batch.ts';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { Codec } from '../../llm/codec.ts';
import type { OptionalField } from '../../llm/protocol.ts';

/** A run's codecs. The fields that an endpoint rejects are stored, because learning them again would take a batch. */
export class BatchCodecs {
  readonly #models: Record<string, ModelSpec>;
  readonly #state: BatchState;
  readonly #codecs = new WeakMap<ModelSpec, Codec>();

  constructor(models: Record<string, ModelSpec>, state: BatchState) {
    this.#models = models;
    this.#state = state;
  }

  /** `spec` is that of `model`, with a template's parameters. */
  getCodec(model: string, spec: ModelSpec): Codec {
    const codec = this.#codecs.getOrInsertComputed(spec, () => new Codec(spec));
    codec.omitFields((this.#state.rejectedFields[model] ?? []) as OptionalField[]);
    return codec;
  }

  getModelCodec(model: string): Codec {
    return this.getCodec(model, this.#models[model]!);
  }

  /** Stores those of `sentFields` that the Model's codec now omits. */
  recordRejectedFields(model: string, sentFields: string[]): void {
    const codec = this.getModelCodec(model);
    const fields = new Set([...(this.#state.rejectedFields[model] ?? []), ...sentFields] as OptionalField[]);
    this.#state.rejectedFields[model] = [...fields].filter((field) => codec.hasRejected(field));
  }
}
