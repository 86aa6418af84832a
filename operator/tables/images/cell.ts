import { imageMeta } from 'image-meta';
import { z } from 'zod';
import { digest } from '../../api/v1alpha1/table.ts';

/** The longer side of a stored image, in pixels. Providers scale a larger image down to about this size. */
export const MAX_IMAGE_SIDE = 1568;

const imageSide = z.int().min(1).max(MAX_IMAGE_SIDE);

/** The JSON value by which a cell refers to a stored image. Its fields are in cache keys, in this order. */
export const imageCell = z.object({
  digest,
  mediaType: z.enum(['image/png', 'image/jpeg']),
  width: imageSide,
  height: imageSide,
});
export type ImageCell = z.output<typeof imageCell>;

export interface ImageHeader {
  type?: string;
  width: number;
  height: number;
  /** The EXIF orientation. 1 is upright. */
  orientation?: number;
}

/** Undefined if `bytes` do not start with the header of a known image format. */
export function readImageHeader(bytes: Uint8Array): ImageHeader | undefined {
  try {
    return imageMeta(bytes) as ImageHeader;
  } catch {
    return undefined;
  }
}

/** The media type of an image that every protocol and server accepts. Undefined for any other format. */
export function getMediaType(header: ImageHeader | undefined): ImageCell['mediaType'] | undefined {
  return header?.type === 'png' ? 'image/png' : header?.type === 'jpg' ? 'image/jpeg' : undefined;
}
