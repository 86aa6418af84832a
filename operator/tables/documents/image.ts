import type { SourceFile } from '../formats/file.ts';
import { normalizeImage } from '../images/normalize.ts';
import { readTiffPages } from '../images/tiff.ts';
import type { Page } from './page.ts';

export async function* readPages({ name }: SourceFile, bytes: Buffer): AsyncGenerator<Page> {
  const isTiff = /^(49492a00|4d4d002a)$/.test(bytes.toString('hex', 0, 4));
  for (const image of isTiff ? readTiffPages(name, bytes) : [await normalizeImage(name, bytes)])
    yield { text: '', lacksTextLayer: true, image };
}
