import { ApwaError, ValidationError } from '../api/errors.ts';
import type { RunSpec } from '../api/internal/run.ts';
import type { SubtaskTemplateSpec } from '../api/v1alpha1/template.ts';
import { isEmbeddingModel } from '../llm/messages.ts';
import type { RetryingModelClient } from '../llm/retry.ts';
import type { Agent } from './agent-loop.ts';
import type { PromptSubtask } from './subtask.ts';

/** The lowest limit on inputs among the large providers. A server with a lower one makes the packs shrink. */
export const EMBEDDING_ROWS_PER_REQUEST = 96;

const CHAT_FIELDS = ['system', 'examples', 'attachments', 'capabilities', 'helpers', 'files'] as const;

/** Rejects a template that an Embeddings Model cannot serve. */
export function checkEmbeddingTemplate(
  template: SubtaskTemplateSpec,
  models: RunSpec['models'],
  sourceLocation: string,
): void {
  const chain = [template.model ?? [], template.fallbackModels ?? []].flat().map((name) => models[name]!);
  if (!chain.some(isEmbeddingModel)) return;
  const createError = (cause: string): ValidationError =>
    new ValidationError('InvalidTemplate', `${sourceLocation} uses a Model with "protocol: Embeddings", ${cause}`);
  if (chain.some((spec) => !isEmbeddingModel(spec) || spec.model !== chain[0]!.model))
    throw createError(
      "so all of its Models need that protocol and the same spec.model. Two models' vectors cannot be compared.",
    );
  const { schema, assertions } = template.output ?? {};
  const field = schema || assertions?.length ? 'output' : CHAT_FIELDS.find((name) => template[name] !== undefined);
  if (field) throw createError(`which takes only a prompt. Remove "${field}".`);
}

/** Returns one line for each row, with its vector. */
export async function requestEmbeddings(
  { model, languageModel }: Agent,
  { messages, pack }: PromptSubtask,
  client: RetryingModelClient,
): Promise<string> {
  const { text } = await client.complete(model, languageModel, { messages, isEmbedding: true });
  const vectorCount = text.split('\n').length;
  const rowCount = pack?.rowCount ?? 1;
  if (vectorCount !== rowCount)
    throw new ApwaError('BadResponse', `The endpoint returned ${vectorCount} vectors for ${rowCount} inputs.`);
  return text;
}
