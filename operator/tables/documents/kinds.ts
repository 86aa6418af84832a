import { COMPRESSION_SUFFIX, readByteChunks, type SourceFile } from '../formats/file.ts';

export type DocumentKind = 'pdf' | 'docx' | 'html' | 'image';

/** Each kind's extensions, and its leading bytes as Latin-1. */
const KINDS: [DocumentKind, RegExp, RegExp][] = [
  ['pdf', /\.pdf$/i, /^%PDF-/],
  // oxlint-disable-next-line no-control-regex
  ['docx', /\.doc[xm]$/i, /^PK\x03\x04/],
  ['html', /\.(x?html|htm)$/i, /^(\xef\xbb\xbf)?\s*<(!doctype html|html)/i],
  // oxlint-disable-next-line no-control-regex
  ['image', /\.(png|jpe?g|gif|webp|bmp|tiff?)$/i, /^(\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*)/s],
];

export function getKindFromName(name: string): DocumentKind | undefined {
  const uncompressedName = name.replace(COMPRESSION_SUFFIX, '');
  return KINDS.find(([, extension]) => extension.test(uncompressedName))?.[0];
}

/** For a file whose name does not show its format, as in many URLs. */
export async function getKindFromSignature(file: SourceFile): Promise<DocumentKind | undefined> {
  for await (const bytes of readByteChunks(file)) {
    const leadingText = bytes.toString('latin1', 0, 256);
    return KINDS.find(([, , signature]) => signature.test(leadingText))?.[0];
  }
  return undefined;
}
