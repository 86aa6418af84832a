// A linear classifier over embeddings, with one softmax for each output field.
import { normalizeVector } from '../../common/vector.ts';
import { decodeVector, encodeVector } from '../../llm/embeddings/vector-text.ts';

/** One output field. Its classes are numbered from 0. */
export interface ClassifierHead {
  classCount: number;
  /** Only compared fields count toward the confidence. */
  isCompared: boolean;
}

export interface Prediction {
  /** The most probable class of each head. */
  classes: number[];
  /** The log-odds that all compared fields are right, before calibration. */
  confidence: number;
}

/** Base64 of 32-bit floats. */
export interface EncodedClassifier {
  center: string;
  weights: string;
}

/** The value of the feature that gives each class its intercept. The other features have a norm of 1. */
const BIAS_FEATURE = 0.25;
const MIN_PROBABILITY = 1e-9;

export class LinearClassifier {
  readonly heads: ClassifierHead[];
  /** The mean of the normalized embeddings. Some models put every text in a narrow cone, which centering undoes. */
  readonly center: Float32Array;
  /** One row of `center.length + 1` weights for each class of each head. */
  readonly weights: Float32Array;
  readonly #probabilities: Float64Array;

  constructor(heads: ClassifierHead[], center: Float32Array, weights?: Float32Array) {
    this.heads = heads;
    this.center = center;
    this.#probabilities = new Float64Array(heads.reduce((total, { classCount }) => total + classCount, 0));
    this.weights = weights ?? new Float32Array(this.#probabilities.length * (center.length + 1));
  }

  static decode(heads: ClassifierHead[], { center, weights }: EncodedClassifier): LinearClassifier {
    return new LinearClassifier(heads, decodeVector(center), decodeVector(weights));
  }

  encode(): EncodedClassifier {
    return { center: encodeVector([...this.center]), weights: encodeVector([...this.weights]) };
  }

  /** `embedding` must be normalized. */
  computeFeatures(embedding: Float32Array): Float32Array {
    const features = new Float32Array(embedding.length + 1);
    for (let index = 0; index < embedding.length; index++) features[index] = embedding[index]! - this.center[index]!;
    normalizeVector(features);
    features[embedding.length] = BIAS_FEATURE;
    return features;
  }

  /** The probabilities of all heads, concatenated. The next call overwrites the result. */
  computeProbabilities(features: Float32Array): Float64Array {
    const { weights } = this;
    const probabilities = this.#probabilities;
    const width = features.length;
    let start = 0;
    for (const { classCount } of this.heads) {
      const end = start + classCount;
      let maxLogit = -Infinity;
      for (let row = start; row < end; row++) {
        let logit = 0;
        for (let index = 0, offset = row * width; index < width; index++)
          logit += weights[offset + index]! * features[index]!;
        maxLogit = Math.max(maxLogit, (probabilities[row] = logit));
      }
      let total = 0;
      for (let row = start; row < end; row++) total += probabilities[row] = Math.exp(probabilities[row]! - maxLogit);
      for (let row = start; row < end; row++) probabilities[row]! /= total;
      start = end;
    }
    return probabilities;
  }

  predict(features: Float32Array): Prediction {
    const probabilities = this.computeProbabilities(features);
    let start = 0;
    let errorOdds = MIN_PROBABILITY;
    const classes = this.heads.map(({ classCount, isCompared }) => {
      const head = probabilities.subarray(start, (start += classCount));
      const best = head.reduce((bestIndex, value, index) => (value > head[bestIndex]! ? index : bestIndex), 0);
      // Only the runner-up counts: the sum over many classes mostly measures the regularization.
      const runnerUp = head.reduce((max, value, index) => (index === best ? max : Math.max(max, value)), 0);
      if (isCompared) errorOdds += runnerUp / head[best]!;
      return best;
    });
    return { classes, confidence: -Math.log(errorOdds) };
  }
}
