import type { Format } from '../../api/v1alpha1/table.ts';
import type { SourceFile } from '../formats/file.ts';
import type { EncodedImage } from '../images/normalize.ts';

export interface Page<Image = EncodedImage> {
  /** Markdown. */
  text: string;
  /** Whether the page shows content that `text` lacks, as a scan does. */
  lacksTextLayer?: boolean;
  image?: Image;
}

/** Parses one file. A format without fixed pages yields one page. */
export type PageReader = (file: SourceFile, bytes: Buffer, format: Format) => AsyncIterable<Page>;
