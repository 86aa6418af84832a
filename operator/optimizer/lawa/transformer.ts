import { Random } from '../../common/random.ts';

export interface NetworkSize {
  width: number;
  layers: number;
}

const WEIGHT_DECAY = 0.05;

/** Attention layers over embedded tokens. It also owns and trains the weights of the output layers. */
export class Transformer {
  readonly width: number;
  readonly #random: Random;
  readonly #weights: { matrix: Matrix; firstMoment: Float64Array; secondMoment: Float64Array }[] = [];
  readonly #tokens: Matrix;
  readonly #input: Matrix;
  readonly #layers: Record<'query' | 'key' | 'value' | 'self', Matrix>[];
  #updateCount = 0;

  /** Each token is a vector of about unit length. */
  constructor(tokens: number[][], { width, layers }: NetworkSize, random: Random) {
    this.width = width;
    this.#random = random;
    this.#tokens = Matrix.fromRows(tokens);
    this.#input = this.createWeight(this.#tokens.columns, width, 0.5);
    const createSquareWeight = (): Matrix => this.createWeight(width, width);
    this.#layers = Array.from({ length: layers }, () => ({
      query: createSquareWeight(),
      key: createSquareWeight(),
      value: createSquareWeight(),
      self: createSquareWeight(),
    }));
  }

  createWeight(rows: number, columns: number, deviation: number = 0.7 / sqrt(rows)): Matrix {
    const values = Float64Array.from(
      { length: rows * columns },
      () => (this.#random.next() - 0.5) * sqrt(12) * deviation,
    );
    const matrix = new Matrix(rows, columns, values);
    this.#weights.push({
      matrix,
      firstMoment: new Float64Array(values.length),
      secondMoment: new Float64Array(values.length),
    });
    return matrix;
  }

  /** Projects every token to the network's width. */
  embedVocabulary(tape: Tape): Matrix {
    return tape.matmul(this.#tokens, this.#input);
  }

  /** Returns one row per token of each sequence. `masks` holds one attention mask per sequence. */
  encode(tape: Tape, vocabulary: Matrix, sequences: number[][], masks: Matrix[]): Matrix {
    let state = tape.gather(
      vocabulary,
      sequences.flat().map((token) => [token]),
    );
    for (const { query, key, value, self } of this.#layers) {
      const attention = tape.maskedAttention(
        tape.matmul(state, query),
        tape.matmul(state, key),
        tape.matmul(state, value),
        masks,
      );
      state = tape.leakyRelu(tape.matmul(state, self, attention), state);
    }
    return state;
  }

  /** Backpropagates the loss gradient on `tape` and applies one AdamW update. */
  updateWeights(tape: Tape, learningRate: number): void {
    for (const { matrix } of this.#weights) matrix.gradient.fill(0);
    tape.backward();
    const step = (learningRate * sqrt(1 - 0.99 ** ++this.#updateCount)) / (1 - 0.9 ** this.#updateCount);
    for (const { matrix, firstMoment, secondMoment } of this.#weights) {
      const { values, gradient } = matrix;
      for (let i = 0; i < values.length; i++) {
        firstMoment[i] = 0.9 * firstMoment[i]! + 0.1 * gradient[i]!;
        secondMoment[i] = 0.99 * secondMoment[i]! + 0.01 * gradient[i]! ** 2;
        values[i]! -=
          (step * firstMoment[i]!) / (sqrt(secondMoment[i]!) + 1e-8) + learningRate * WEIGHT_DECAY * values[i]!;
      }
    }
  }

  /** Returns a function that restores the current weights. */
  snapshotWeights(): () => void {
    const saved = this.#weights.map(({ matrix }) => matrix.values.slice());
    return () => this.#weights.forEach(({ matrix }, i) => matrix.values.set(saved[i]!));
  }
}

export type Embeddings = Map<string, number[]>;

/**
 * Subtracts the mean embedding, because agents' prompts are similar. Projects the residuals onto an orthonormal basis
 * of their span, which preserves every angle and needs one coordinate per agent instead of 384.
 */
export function centerAndProjectEmbeddings(embeddings: Embeddings): number[][] {
  const vectors = [...embeddings.values()];
  const computeInnerProduct = (a: number[], b: number[]): number => a.reduce((sum, value, i) => sum + value * b[i]!, 0);
  const normalize = (vector: number[], length = Math.hypot(...vector)): number[] =>
    vector.map((x) => x / (length + 1e-9));
  const centroid = vectors[0]!.map((_, i) => vectors.reduce((sum, vector) => sum + vector[i]!, 0) / vectors.length);
  const residuals = vectors.map((vector) => normalize(vector.map((value, i) => value - centroid[i]!)));
  const basis: number[][] = [];
  for (let residual of residuals) {
    for (const axis of basis) {
      const projection = computeInnerProduct(residual, axis);
      residual = residual.map((value, i) => value - projection * axis[i]!);
    }
    if (Math.hypot(...residual) > 1e-6) basis.push(normalize(residual));
  }
  return residuals.map((vector) => basis.map((axis) => computeInnerProduct(vector, axis)));
}

/** The derivative of -log σ(margin), the loss of Equations 12 and 14. */
export function computePreferenceGradient(margin: number): number {
  return -1 / (1 + Math.exp(margin));
}

export class Matrix {
  readonly rows: number;
  readonly columns: number;
  readonly values: Float64Array;
  #gradient: Float64Array | undefined;

  constructor(rows: number, columns: number, values: Float64Array = new Float64Array(rows * columns)) {
    this.rows = rows;
    this.columns = columns;
    this.values = values;
  }

  static fromRows(rows: number[][]): Matrix {
    return new Matrix(rows.length, rows[0]!.length, Float64Array.from(rows.flat()));
  }

  get gradient(): Float64Array {
    return (this.#gradient ??= new Float64Array(this.values.length));
  }
}

const { exp, max, sqrt } = Math;
const MAX_LOGIT = 10;

function addScaled(
  target: Float64Array,
  targetOffset: number,
  source: Float64Array,
  sourceOffset: number,
  length: number,
  scale: number,
): void {
  for (let i = 0; i < length; i++) target[targetOffset + i]! += scale * source[sourceOffset + i]!;
}

function computeDotProduct(a: Float64Array, aOffset: number, b: Float64Array, bOffset: number, length: number): number {
  let sum = 0;
  for (let i = 0; i < length; i++) sum += a[aOffset + i]! * b[bOffset + i]!;
  return sum;
}

/**
 * Reverse-mode differentiation of the operations that both networks need. Graphs of any size are concatenated in one
 * matrix, so there is no padding and no per-shape compilation.
 */
export class Tape {
  readonly #backwardSteps: (() => void)[] = [];

  /** Backpropagates the gradients that the caller set on the outputs to every input. */
  backward(): void {
    for (const step of this.#backwardSteps.toReversed()) step();
  }

  /** Returns the product of `a` and `b`, plus `addend` if present. */
  matmul(a: Matrix, b: Matrix, addend?: Matrix): Matrix {
    const { rows, columns: inner, values: left } = a;
    const { columns, values: right } = b;
    const output = new Matrix(rows, columns, addend?.values.slice());
    for (let i = 0; i < rows; i++)
      for (let k = 0; k < inner; k++)
        if (left[i * inner + k])
          addScaled(output.values, i * columns, right, k * columns, columns, left[i * inner + k]!);
    this.#backwardSteps.push(() => {
      const [outputGradient, leftGradient, rightGradient] = [output.gradient, a.gradient, b.gradient];
      if (addend) addScaled(addend.gradient, 0, outputGradient, 0, outputGradient.length, 1);
      for (let i = 0; i < rows; i++)
        for (let k = 0; k < inner; k++) {
          const factor = left[i * inner + k]!;
          let sum = 0;
          for (
            let j = 0, outputIndex = i * columns, rightIndex = k * columns;
            j < columns;
            j++, outputIndex++, rightIndex++
          ) {
            sum += outputGradient[outputIndex]! * right[rightIndex]!;
            rightGradient[rightIndex]! += factor * outputGradient[outputIndex]!;
          }
          leftGradient[i * inner + k]! += sum;
        }
    });
    return output;
  }

  /** Returns the product of `a` and the transpose of `b`. */
  matmulTransposed(a: Matrix, b: Matrix): Matrix {
    const transposed = new Matrix(b.columns, b.rows);
    const getTransposedIndex = (index: number): number => (index % b.columns) * b.rows + Math.floor(index / b.columns);
    b.values.forEach((value, index) => (transposed.values[getTransposedIndex(index)] = value));
    this.#backwardSteps.push(() =>
      b.values.forEach((_, index) => (b.gradient[index]! += transposed.gradient[getTransposedIndex(index)]!)),
    );
    return this.matmul(a, transposed);
  }

  /** Returns the leaky ReLU of `a`, plus `addend` if present. */
  leakyRelu(a: Matrix, addend?: Matrix): Matrix {
    const { values } = a;
    const output = new Matrix(a.rows, a.columns, addend?.values.slice());
    for (let i = 0; i < values.length; i++) output.values[i]! += max(values[i]!, 0.1 * values[i]!);
    this.#backwardSteps.push(() => {
      const [outputGradient, inputGradient] = [output.gradient, a.gradient];
      if (addend) addScaled(addend.gradient, 0, outputGradient, 0, outputGradient.length, 1);
      for (let i = 0; i < values.length; i++)
        inputGradient[i]! += values[i]! > 0 ? outputGradient[i]! : 0.1 * outputGradient[i]!;
    });
    return output;
  }

  /** Returns the sum of the rows in each of `groups`, multiplied by `scale`. */
  gather(a: Matrix, groups: number[][], scale: number = 1): Matrix {
    const { columns } = a;
    const output = new Matrix(groups.length, columns);
    for (const [i, group] of groups.entries())
      for (const row of group) addScaled(output.values, i * columns, a.values, row * columns, columns, scale);
    this.#backwardSteps.push(() => {
      for (const [i, group] of groups.entries())
        for (const row of group) addScaled(a.gradient, row * columns, output.gradient, i * columns, columns, scale);
    });
    return output;
  }

  /** Attention within each sequence. Row i weights row j ≤ i by mask[i, j] times the exponential of their logit. */
  maskedAttention(queries: Matrix, keys: Matrix, values: Matrix, masks: Matrix[]): Matrix {
    const { rows, columns: width } = queries;
    const scale = 1 / sqrt(width);
    const output = new Matrix(rows, width);
    const attentionWeights = new Float64Array(masks.reduce((sum, mask) => sum + mask.values.length, 0));
    const forEachRow = (
      visit: (mask: Matrix, i: number, sequenceOffset: number, weightOffset: number) => void,
    ): void => {
      let [sequenceOffset, weightOffset] = [0, 0];
      for (const mask of masks) {
        for (let i = 0; i < mask.rows; i++, weightOffset += mask.rows) visit(mask, i, sequenceOffset, weightOffset);
        sequenceOffset += mask.rows * width;
      }
    };

    forEachRow((mask, i, sequenceOffset, weightOffset) => {
      const rowOffset = sequenceOffset + i * width;
      let total = 0;
      for (let j = 0; j <= i; j++) {
        // A soft limit of `MAX_LOGIT` keeps the exponential finite and the function smooth.
        const logit =
          scale * computeDotProduct(queries.values, rowOffset, keys.values, sequenceOffset + j * width, width);
        attentionWeights[weightOffset + j] = exp(logit / sqrt(1 + (logit / MAX_LOGIT) ** 2));
        total += mask.values[i * mask.rows + j]! * attentionWeights[weightOffset + j]!;
      }
      for (let j = 0; j <= i; j++) {
        const weight = mask.values[i * mask.rows + j]! * (attentionWeights[weightOffset + j]! /= total);
        if (weight) addScaled(output.values, rowOffset, values.values, sequenceOffset + j * width, width, weight);
      }
    });
    this.#backwardSteps.push(() =>
      forEachRow((mask, i, sequenceOffset, weightOffset) => {
        const [rowOffset, outputGradient] = [sequenceOffset + i * width, output.gradient];
        const mean = computeDotProduct(outputGradient, rowOffset, output.values, rowOffset, width);
        for (let j = 0; j <= i; j++) {
          const [otherOffset, weight] = [sequenceOffset + j * width, mask.values[i * mask.rows + j]!];
          const maskGradient =
            attentionWeights[weightOffset + j]! *
            (computeDotProduct(outputGradient, rowOffset, values.values, otherOffset, width) - mean);
          mask.gradient[i * mask.rows + j]! += maskGradient;
          if (!weight) continue;
          const logit = scale * computeDotProduct(queries.values, rowOffset, keys.values, otherOffset, width);
          const softLimitFactor = 1 + (logit / MAX_LOGIT) ** 2;
          const logitGradient = (weight * maskGradient * scale) / (softLimitFactor * sqrt(softLimitFactor));
          addScaled(
            values.gradient,
            otherOffset,
            outputGradient,
            rowOffset,
            width,
            weight * attentionWeights[weightOffset + j]!,
          );
          addScaled(queries.gradient, rowOffset, keys.values, otherOffset, width, logitGradient);
          addScaled(keys.gradient, otherOffset, queries.values, rowOffset, width, logitGradient);
        }
      }),
    );
    return output;
  }
}
