import type { Json } from '../../common/json.ts';
import { toPlainText } from '../../tables/cells.ts';

const HASH_BITS = 24;
/** A longer cell keeps its most distinctive n-grams, which bounds the index's memory per row. */
const MAX_NGRAMS_PER_CELL = 512;
// From here on, scripts such as Chinese have words of two characters and no spaces.
const FIRST_CJK_CODE_UNIT = 0x2e80;
const SPACE = 32;

/** A row's n-grams. The weights of each cell have length 1. */
export interface SparseVector {
  ids: number[];
  weights: number[];
  nonNullCount: number;
}

/** Removes case, accents and punctuation, so that "PS-LX350" equals "pslx350". */
function normalizeText(cell: Json): string {
  if (cell === null) return '';
  const text = toPlainText(cell).normalize('NFKD').toLowerCase();
  return ` ${text.replace(/[\u0300-\u036f'’.-]/g, '').replace(/[\p{P}\s]+/gu, ' ')} `.normalize();
}

/** Weights the character 3- and 4-grams of words by TF-IDF. Each column has its own n-grams. */
export class NgramVocabulary {
  /** By id. Id 0 is unused. */
  readonly #rowFrequencies = [0];
  readonly #idByHash = new Int32Array(2 ** HASH_BITS);
  #rowCount = 0;

  get size(): number {
    return this.#rowFrequencies.length;
  }

  #countNgrams(cell: Json, columnIndex: number): Map<number, number> {
    const text = normalizeText(cell);
    const counts = new Map<number, number>();
    for (let start = 0; start < text.length - 2; start++) {
      let hash = Math.imul(columnIndex + 1, 0x9e3779b1);
      const minLength = text.charCodeAt(start) >= FIRST_CJK_CODE_UNIT ? 2 : 3;
      for (let length = 1; length <= 4 && start + length <= text.length; length++) {
        const codeUnit = text.charCodeAt(start + length - 1);
        hash = Math.imul(hash ^ (hash >>> 15) ^ codeUnit, 0x85ebca6b);
        if (length >= minLength) {
          const id = (this.#idByHash[hash >>> (32 - HASH_BITS)] ||= this.#rowFrequencies.push(0) - 1);
          counts.set(id, (counts.get(id) ?? 0) + 1);
        }
        if (codeUnit === SPACE && length > 1) break;
      }
    }
    return counts;
  }

  /** Every row must be added before the first is vectorized. Returns the number of entries in its vector. */
  addRow(cells: Json[]): number {
    this.#rowCount++;
    let entryCount = 0;
    for (const [columnIndex, cell] of cells.entries()) {
      const counts = this.#countNgrams(cell, columnIndex);
      for (const id of counts.keys()) this.#rowFrequencies[id]!++;
      entryCount += Math.min(counts.size, MAX_NGRAMS_PER_CELL);
    }
    return entryCount;
  }

  vectorizeRow(cells: Json[]): SparseVector {
    const vector: SparseVector = { ids: [], weights: [], nonNullCount: 0 };
    for (const [columnIndex, cell] of cells.entries()) {
      let entries = Array.from(this.#countNgrams(cell, columnIndex), ([id, count]) => {
        const inverseFrequency = 1 + Math.log((1 + this.#rowCount) / (1 + this.#rowFrequencies[id]!));
        return { id, weight: (1 + Math.log(count)) * inverseFrequency };
      });
      if (entries.length > MAX_NGRAMS_PER_CELL)
        entries = entries.sort((a, b) => b.weight - a.weight || a.id - b.id).slice(0, MAX_NGRAMS_PER_CELL);
      const length = Math.sqrt(entries.reduce((sum, { weight }) => sum + weight * weight, 0));
      for (const { id, weight } of entries) {
        vector.ids.push(id);
        vector.weights.push(weight / length);
      }
      if (length) vector.nonNullCount++;
    }
    return vector;
  }
}
