import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { getScope, type SubtaskFailure } from '../../agents/subtask.ts';
import { computeFingerprint } from '../../common/json.ts';
import type { ResponseCache } from '../cache/response-cache.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import type { ResolveRequest, SubtaskResult } from '../resolver.ts';
import { PromptEmbedder } from './classifier-embedder.ts';
import { type ClassifierField, listClassifierFields } from './classifier-fields.ts';
import { type EncodedClassifier, LinearClassifier } from './classifier-model.ts';
import type { Plan } from './plan.ts';

/** A trained classifier, as a decision stores it. */
export interface StoredClassifier extends EncodedClassifier {
  name: string;
  /** A hash of the step's input on which it was trained and tested. */
  input: string;
  /** The confidence above which it produces the output of a row of that input. */
  threshold: number;
  /** For any other input, whose hardest rows have not been removed by labeling. */
  newRowThreshold: number;
}

const PASSED_ON: SubtaskFailure = { reason: 'Unfinished', message: 'The classifier passed the row to the reference.' };

/**
 * Produces the outputs of the rows on which a classifier is confident, and passes on the others. It caches its outputs
 * like responses, so a later run or a replay finds the same rows without their vectors.
 */
export class ClassifierPlan implements Plan {
  readonly name: string;
  readonly #cache: ResponseCache;
  readonly #embedder: PromptEmbedder;
  readonly #fields: ClassifierField[];
  readonly #classifier: LinearClassifier;
  readonly #threshold: number;
  /** It sends no request, and only names the cache partition of this classifier's outputs. */
  readonly #template: CompiledTemplate;

  /** `input` is the hash of the step's current input. */
  constructor(setup: StepSetup, cache: ResponseCache, stored: StoredClassifier, input?: string) {
    this.name = stored.name;
    this.#cache = cache;
    this.#embedder = new PromptEmbedder(setup);
    this.#fields = listClassifierFields(setup);
    this.#classifier = LinearClassifier.decode(this.#fields, stored);
    this.#threshold = input === stored.input ? stored.threshold : stored.newRowThreshold;
    const revision = `classifier-${computeFingerprint(stored, 32)}`;
    this.#template = setup.template.derive({ fallbackModels: undefined, cache: { revision } });
  }

  async prepare(subtaskCount: number): Promise<void> {
    await Promise.all([this.#cache.open(this.#template), this.#embedder.prepare(subtaskCount)]);
  }

  async #findOutput(request: ResolveRequest): Promise<ReturnType<ResponseCache['find']>> {
    const query = { ...request, template: this.#template };
    for (let loading; (loading = this.#cache.loadEntries(query));) await loading;
    return this.#cache.find(query);
  }

  async isCached(request: ResolveRequest): Promise<boolean> {
    return (await this.#findOutput(request)) !== undefined;
  }

  /** Undefined if the classifier is not confident, or its output is not valid for this row. */
  #classify(vector: Float32Array | undefined, { subtask, isUsable }: ResolveRequest): string | undefined {
    const classifier = this.#classifier;
    if (vector?.length !== classifier.center.length) return undefined;
    const { classes, confidence } = classifier.predict(classifier.computeFeatures(vector));
    if (!(confidence > this.#threshold)) return undefined;
    const entries = this.#fields.map(({ name, values }, index) => [name, values[classes[index]!]]);
    const text = JSON.stringify(Object.fromEntries(entries));
    return this.#template.validator.validate(text, getScope(subtask)) || isUsable?.(text) === false ? undefined : text;
  }

  async resolve(request: ResolveRequest): Promise<SubtaskResult> {
    const source = { model: this.#embedder.template.model, plan: this.name };
    const cached = await this.#findOutput(request);
    if (cached) return { ...cached, ...source, reused: true };
    const embedding = await this.#embedder.embedRow(request);
    if ('failure' in embedding) return embedding;
    const { vector, tokens } = embedding;
    const text = this.#classify(vector, request);
    if (text === undefined) return { failure: PASSED_ON, tokens, isPassedOn: true, ...source };
    await this.#cache.commit({ ...request, template: this.#template }, { text, tokens });
    return { text, tokens, ...source };
  }
}
