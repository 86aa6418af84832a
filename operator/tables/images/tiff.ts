import { type Canvas, createCanvas } from '@napi-rs/canvas';
import UTIF from 'utif2';
import { checkPixelCount, createBitmapCanvas, type EncodedImage, scaleAndEncode } from './normalize.ts';

const TAGS = {
  subfileType: 't254',
  width: 't256',
  height: 't257',
  compression: 't259',
  orientation: 't274',
  xResolution: 't282',
  yResolution: 't283',
};

// The decoder returns a blank bitmap for any other compression.
const COMPRESSIONS = new Set([1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946]);

/** The linear part of the canvas transform for each orientation from 2 to 8. */
const TRANSFORMS: Record<number, [number, number, number, number]> = {
  2: [-1, 0, 0, 1],
  3: [-1, 0, 0, -1],
  4: [1, 0, 0, -1],
  5: [0, 1, 1, 0],
  6: [0, 1, -1, 0],
  7: [0, -1, -1, 0],
  8: [0, -1, 1, 0],
};

/** A rational value is a pair of integers. */
function readTag(directory: UTIF.IFD, tag: keyof typeof TAGS): number | undefined {
  const value = (directory[TAGS[tag]] as (number | [number, number])[] | undefined)?.[0];
  return Array.isArray(value) ? value[0] / value[1] : value;
}

function applyOrientation(source: Canvas, orientation: number): Canvas {
  const transform = TRANSFORMS[orientation];
  if (!transform) return source;
  const { width, height } = source;
  const canvas = orientation >= 5 ? createCanvas(height, width) : createCanvas(width, height);
  const context = canvas.getContext('2d');
  context.setTransform(...transform, canvas.width / 2, canvas.height / 2);
  context.drawImage(source, -width / 2, -height / 2);
  return canvas;
}

/** An image for each page of a TIFF file. */
export function* readTiffPages(name: string, bytes: Buffer): Generator<EncodedImage> {
  // Bit 0 of the subfile type marks a thumbnail.
  const pages = UTIF.decode(bytes).filter((directory) => !((readTag(directory, 'subfileType') ?? 0) & 1));
  for (const page of pages) {
    const [width, height] = [readTag(page, 'width'), readTag(page, 'height')];
    if (!width || !height || !COMPRESSIONS.has(readTag(page, 'compression') ?? 1))
      throw new Error('A page has no size, or its compression is unsupported.');
    checkPixelCount(name, width, height);
    // A copy, because the decoder stores the pixels in the directory.
    const decoded = { ...page };
    UTIF.decodeImage(bytes, decoded);
    const orientation = readTag(page, 'orientation') ?? 1;
    const canvas = applyOrientation(createBitmapCanvas({ data: UTIF.toRGBA8(decoded), width, height }), orientation);
    // A fax has half as many lines per inch as columns.
    const stretch = readTag(page, 'xResolution')! / readTag(page, 'yResolution')! || 1;
    yield scaleAndEncode(canvas, canvas.width, canvas.height * (orientation < 5 && stretch < 4 ? stretch : 1));
  }
}
