// Fits a LinearClassifier by stochastic gradient descent on the L2-regularized cross-entropy.
import { setImmediate } from 'node:timers/promises';
import type { Random } from '../../../common/random.ts';
import type { LinearClassifier } from '../../../engine/plans/classifier-model.ts';

const EPOCH_COUNT = 8;
const LEARNING_RATE = 4;
/** The weight of the summed loss against half the squared norm of the weights. */
const INVERSE_REGULARIZATION = 20;
/** Most classes have a negligible gradient on a row, and skipping them halves the time. */
const MIN_GRADIENT = 1e-3;
/** A few milliseconds of work. */
const MULTIPLICATIONS_PER_YIELD = 4_000_000;

export interface LabeledRow {
  features: Float32Array;
  classes: number[];
}

/** Calls `visit` for each item, and yields to the event loop in between. Each call costs about `operationCount`. */
export async function visitInSlices<T>(items: T[], operationCount: number, visit: (item: T) => void): Promise<void> {
  const sliceSize = Math.ceil(MULTIPLICATIONS_PER_YIELD / (operationCount + 1000));
  for (const [index, item] of items.entries()) {
    if (index % sliceSize === 0) await setImmediate();
    visit(item);
  }
}

function applyGradient(classifier: LinearClassifier, { features, classes }: LabeledRow, rate: number): void {
  const { heads, weights } = classifier;
  const gradients = classifier.computeProbabilities(features);
  let start = 0;
  for (const [index, { classCount }] of heads.entries()) {
    gradients[start + classes[index]!]! -= 1;
    start += classCount;
  }
  for (let row = 0; row < gradients.length; row++) {
    if (Math.abs(gradients[row]!) < MIN_GRADIENT) continue;
    const step = rate * gradients[row]!;
    for (let index = 0, offset = row * features.length; index < features.length; index++)
      weights[offset + index]! -= step * features[index]!;
  }
}

/** Continues from the classifier's current weights. */
export async function fitClassifier(classifier: LinearClassifier, rows: LabeledRow[], random: Random): Promise<void> {
  const { weights } = classifier;
  for (let epoch = 0; epoch < EPOCH_COUNT; epoch++) {
    const rate = LEARNING_RATE * (1 - epoch / EPOCH_COUNT) ** 2;
    const decay = Math.exp(-rate / INVERSE_REGULARIZATION);
    for (let index = 0; index < weights.length; index++) weights[index]! *= decay;
    await visitInSlices(random.shuffle(rows), weights.length, (row) => applyGradient(classifier, row, rate));
  }
}
