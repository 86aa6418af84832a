import { BYTES_PER_TOKEN } from '../answer.ts';
import { createBadRequest } from '../errors.ts';
import { fingerprint } from '../random.ts';
import type { ParsedRequest, Segment } from './protocol.ts';

/** What OpenAI bills for a 1024 by 1024 image in high detail. The simulator does not decode images. */
const IMAGE_TOKENS = 765;
const IMAGE_SIGNATURES: Record<string, string> = {
  'image/png': 'iVBORw0KGg',
  'image/jpeg': '/9j/',
  'image/gif': 'R0lGOD',
  'image/webp': 'UklGR',
};

/** Collects a request's blocks while a protocol converts it. */
export class SegmentList {
  readonly #segments: Segment[] = [];
  #extraBytes = 0;
  #imageKey = '';

  get markCount(): number {
    return this.#segments.filter(({ isMarked }) => isMarked).length;
  }

  addText(role: string, text: string, mark?: unknown): void {
    this.#segments.push({ role, text, isMarked: Boolean(mark) });
  }

  /** Adds a schema, tool definition or tool call, which is billed as its JSON. */
  addJson(role: string, value: unknown, mark?: unknown): void {
    if (value == null) return;
    const text = JSON.stringify(value);
    this.#extraBytes += Buffer.byteLength(text);
    this.addText(role, text, mark);
  }

  addImage(url: string, path: string, mark?: unknown): void {
    const [header, mediaType] = /^data:([^;]*);base64,/.exec(url) ?? [];
    const signature = IMAGE_SIGNATURES[mediaType ?? ''];
    if (!signature || !url.startsWith(signature, header!.length)) {
      const message = `${path}: the image must be base64 PNG, JPEG, GIF or WebP data that matches its media type.`;
      throw createBadRequest(message, path, 'invalid_image_format');
    }
    const [text, bytes] = [`${fingerprint(url)}`, IMAGE_TOKENS * BYTES_PER_TOKEN];
    this.#extraBytes += bytes;
    this.#imageKey += `/${text}`;
    this.#segments.push({ role: 'image', text, bytes, isMarked: Boolean(mark) });
  }

  markLastSegment(): void {
    this.#segments.at(-1)!.isMarked = true;
  }

  summarize(): Pick<ParsedRequest, 'extraTokens' | 'imageKey' | 'listSegments'> {
    return {
      extraTokens: Math.ceil(this.#extraBytes / BYTES_PER_TOKEN),
      imageKey: this.#imageKey,
      listSegments: () => this.#segments,
    };
  }
}

export type ChatPart = { type: string; text?: string; image_url?: { url: string } };

/** Content in chat form: a string, unless it has an image. */
export const joinParts = (parts: ChatPart[]): string | ChatPart[] =>
  parts.some(({ image_url }) => image_url) ? parts : parts.map(({ text }) => text).join('');
