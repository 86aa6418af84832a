// LiteParse misplaces words and table cells in Hebrew and Arabic text. pdf-inspector orders them correctly, but is
// worse at other tables and at forms, and cannot read a file in batches.
import { initSync, processPdf } from '@firecrawl/pdf-inspector-wasm';
import type { ParsedPage } from '@llamaindex/liteparse-wasm';
import { readWasm } from './wasm.ts';

/** The share of a page's letters and digits that must be kept, because pdf-inspector can drop running headers. */
const MIN_KEPT_FRACTION = 0.98;

initSync({ module: readWasm('@firecrawl/pdf-inspector-wasm/pdf_inspector_wasm_bg.wasm') });

function countAlphanumerics(text: string): number {
  return text.normalize('NFKC').match(/[\p{L}\p{N}]/gu)?.length ?? 0;
}

/** Empty if pdf-inspector cannot open the file. LiteParse repairs more kinds of damage. */
function convertPages(bytes: Buffer, pages: ParsedPage[]): string {
  try {
    return processPdf(bytes, { pages: pages.map(({ pageNum }) => pageNum), includePageMarkers: true }).markdown ?? '';
  } catch {
    return '';
  }
}

/** The Markdown of `pages` by page number. A page is absent if the result would lose text. */
export function readRightToLeftPages(bytes: Buffer, pages: ParsedPage[]): Map<number, string> {
  const parts = convertPages(bytes, pages).split(/^<!-- Page (\d+) -->$/m);
  const texts = new Map<number, string>();
  for (let index = 1; index < parts.length; index += 2) texts.set(Number(parts[index]), parts[index + 1]!);
  for (const { pageNum, text } of pages)
    if (countAlphanumerics(texts.get(pageNum) ?? '') < MIN_KEPT_FRACTION * countAlphanumerics(text))
      texts.delete(pageNum);
  return texts;
}
