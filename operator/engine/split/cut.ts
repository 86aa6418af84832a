/** In order of preference. A chunk ends after a match, so it keeps its trailing whitespace. */
const BOUNDARIES = [
  /\n(?:[^\S\n]*\n)+/g,
  /[.!?…؟।][\p{Pe}\p{Pf}"']{0,4}\s+|[。！？][\p{Pe}\p{Pf}]{0,4}/gu,
  /\n/g,
  /\s+/g,
];
// A boundary earlier than this would leave a chunk that is not worth a request, such as a heading alone.
const MIN_FILL_FRACTION = 0.25;

const encoder = new TextEncoder();
let graphemeSegmenter: Intl.Segmenter | undefined;

/** The index of the grapheme that contains `index`. */
function findGraphemeStart(text: string, index: number): number {
  return (graphemeSegmenter ??= new Intl.Segmenter()).segment(text).containing(index)!.index;
}

/** Returns the length of the best chunk of `text` that is longer than `minLength` and at most `maxLength`. */
function findChunkLength(text: string, minLength: number, maxLength: number): number {
  const window = text.slice(0, maxLength);
  for (const boundary of BOUNDARIES) {
    let end = 0;
    for (const match of window.matchAll(boundary)) end = match.index + match[0].length;
    if (end > minLength) return end;
  }
  const graphemeStart = findGraphemeStart(text, maxLength);
  return graphemeStart > minLength ? graphemeStart : maxLength;
}

/** Returns the longest suffix of `chunk` that has at most `maxBytes`, from a word's start if it has several words. */
function getOverlap(chunk: string, maxBytes: number): string {
  if (!maxBytes) return '';
  const bytes = Buffer.from(chunk);
  if (bytes.length <= maxBytes) return chunk;
  // The first character is over the limit, and may be incomplete.
  const suffix = bytes.subarray(-maxBytes - 1).toString();
  const wordStart = /\s(?=\S)/.exec(suffix);
  return wordStart ? suffix.slice(wordStart.index + 1) : suffix.replace(/^(?:\uFFFD{1,3}|.)/su, '');
}

/**
 * Cuts `text` into chunks of at most `maxBytes` in UTF-8. Each starts with up to `overlapBytes` of the previous chunk,
 * and without those prefixes the chunks concatenate to `text`. `overlapBytes` must be at most half of `maxBytes`.
 */
export function* cutText(text: string, maxBytes: number, overlapBytes: number): Generator<string> {
  if (Buffer.byteLength(text) <= maxBytes) return yield text;
  const buffer = new Uint8Array(maxBytes);
  for (let start = 0, overlapLength = 0; ;) {
    // Two more code units show whether the last grapheme continues.
    const window = text.slice(start, start + maxBytes + 2);
    const maxLength = encoder.encodeInto(window, buffer).read;
    if (start + maxLength === text.length) return yield window;
    const minLength = overlapLength + (maxLength - overlapLength) * MIN_FILL_FRACTION;
    const chunk = window.slice(0, findChunkLength(window, minLength, maxLength));
    yield chunk;
    overlapLength = getOverlap(chunk, overlapBytes).length;
    start += chunk.length - overlapLength;
  }
}
