import { type Canvas, createCanvas, type Image, ImageData, loadImage } from '@napi-rs/canvas';
import { ValidationError } from '../../api/errors.ts';
import { MAX_IMAGE_BYTES } from '../../store/images.ts';
import { getMediaType, type ImageCell, MAX_IMAGE_SIDE, readImageHeader } from './cell.ts';

export interface EncodedImage extends Omit<ImageCell, 'digest'> {
  bytes: Uint8Array;
}

/** Four bytes a pixel, in RGBA order. */
export interface Bitmap {
  data: Uint8Array;
  width: number;
  height: number;
}

const MAX_MEGAPIXELS = 120;
const JPEG_QUALITY = 85;
const DECODABLE_TYPES = new Set(['png', 'jpg', 'gif', 'webp', 'bmp']);

export function checkPixelCount(name: string, width: number, height: number): void {
  if (width * height <= MAX_MEGAPIXELS * 1e6) return;
  throw new ValidationError(
    'DocumentTooLarge',
    `${name} has ${width} x ${height} pixels, which is over the limit of ${MAX_MEGAPIXELS} megapixels. Scale it down.`,
  );
}

export function createBitmapCanvas({ data, width, height }: Bitmap): Canvas {
  const canvas = createCanvas(width, height);
  const pixels = new Uint8ClampedArray(data.buffer, data.byteOffset, width * height * 4);
  canvas.getContext('2d').putImageData(new ImageData(pixels, width, height), 0, 0);
  return canvas;
}

export function encodeJpeg(canvas: Canvas): EncodedImage {
  const { width, height } = canvas;
  return { bytes: canvas.encodeSync('jpeg', JPEG_QUALITY), mediaType: 'image/jpeg', width, height };
}

/** Scales `source` down to `MAX_IMAGE_SIDE`, on a white background. `width` and `height` give the aspect ratio. */
export function scaleAndEncode(
  source: Image | Canvas,
  width: number = source.width,
  height: number = source.height,
): EncodedImage {
  const scale = Math.min(1, MAX_IMAGE_SIDE / Math.max(width, height));
  const canvas = createCanvas(Math.max(1, Math.round(width * scale)), Math.max(1, Math.round(height * scale)));
  const context = canvas.getContext('2d');
  context.fillStyle = 'white';
  context.fillRect(0, 0, canvas.width, canvas.height);
  // Only this quality uses mipmaps, without which thin strokes vanish.
  context.imageSmoothingQuality = 'medium';
  context.drawImage(source, 0, 0, canvas.width, canvas.height);
  return encodeJpeg(canvas);
}

/** The decoder silently fills in the missing part of a PNG or JPEG file, so its end marker is checked. */
function isTruncated(bytes: Buffer, type: string): boolean {
  if (type === 'png') return !bytes.includes('IEND');
  if (type !== 'jpg') return false;
  // The metadata segments can hold a thumbnail with an end marker of its own.
  let offset = 2;
  while (bytes[offset] === 0xff && bytes[offset + 1]! >= 0xe0) offset += 2 + bytes.readUInt16BE(offset + 2);
  return !bytes.includes('ffd9', offset, 'hex');
}

function isOpaque(image: Image): boolean {
  const context = createCanvas(image.width, image.height).getContext('2d');
  context.drawImage(image, 0, 0);
  const { data } = context.getImageData(0, 0, image.width, image.height);
  for (let index = 3; index < data.length; index += 4) if (data[index] !== 255) return false;
  return true;
}

/**
 * Returns the file's own bytes if a model can be sent them, and otherwise an upright, scaled JPEG. Model servers ignore
 * the EXIF orientation, and some show transparent pixels as black.
 */
export async function normalizeImage(name: string, bytes: Buffer): Promise<EncodedImage> {
  const header = readImageHeader(bytes);
  if (!DECODABLE_TYPES.has(header?.type ?? ''))
    throw new ValidationError('UnreadableFile', `${name} is not a PNG, JPEG, GIF, WebP, BMP or TIFF image.`);
  if (isTruncated(bytes, header!.type!)) throw new ValidationError('UnreadableFile', `${name} is truncated.`);
  checkPixelCount(name, header!.width, header!.height);
  // The decoder applies the EXIF orientation.
  const image = await loadImage(bytes);
  const { width, height } = image;
  const mediaType = getMediaType(header);
  const isUsable =
    mediaType &&
    (header!.orientation ?? 1) === 1 &&
    width === header!.width &&
    Math.max(width, height) <= MAX_IMAGE_SIDE &&
    bytes.length <= MAX_IMAGE_BYTES &&
    (mediaType === 'image/jpeg' || isOpaque(image));
  return isUsable ? { bytes, mediaType, width, height } : scaleAndEncode(image);
}
