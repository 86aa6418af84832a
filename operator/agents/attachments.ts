import { ApwaError } from '../api/errors.ts';
import { getReasonTraits } from '../api/reasons.ts';
import type { Row } from '../common/json.ts';
import { RequestError } from '../llm/errors.ts';
import type { LanguageModel } from '../llm/language-model.ts';
import { getImages, type Image, type Message } from '../llm/messages.ts';
import { getMediaType, imageCell, readImageHeader } from '../tables/images/cell.ts';

/** Reads a stored image of the run's own tenant, verified against `digest`. */
export type ReadImage = (digest: string) => Promise<Buffer>;

/** Anthropic's limit, which is the lowest of the large providers. */
const MAX_IMAGES_PER_REQUEST = 100;

/** The images in the cells `columns` of `row`, without their bytes. A cell holds an image, a list of images or null. */
export function listAttachments(row: Row, columns: string[]): Image[] {
  const images = columns.flatMap((column) =>
    [row[column]].flat().flatMap((value) => {
      if (value === null || value === undefined) return [];
      const { data } = imageCell.safeParse(value);
      if (data) return [data];
      throw new ApwaError(
        'TemplateFailed',
        `attachments names "${column}", but this row's cell is not an image, a list of images or null.`,
      );
    }),
  );
  if (images.length <= MAX_IMAGES_PER_REQUEST) return images;
  throw new ApwaError(
    'TemplateFailed',
    `The row has ${images.length} images, and a request can have ${MAX_IMAGES_PER_REQUEST}. Set format.split: page on the DataTable.`,
  );
}

async function loadImage(image: Image, readImage: ReadImage): Promise<Image> {
  const bytes = await readImage(image.digest);
  const header = readImageHeader(bytes);
  // SQL can edit a cell, and the budget reserved tokens for the size that the cell states.
  if (getMediaType(header) !== image.mediaType || header!.width !== image.width || header!.height !== image.height)
    throw new ApwaError('InvalidCell', "An image cell's mediaType, width or height differs from the stored image's.");
  return { ...image, data: bytes.toString('base64') };
}

/** A copy of `messages` whose images have their `data`. `messages` is unchanged, because it is kept and hashed. */
export async function loadImageData(messages: Message[], readImage: ReadImage): Promise<Message[]> {
  const loaded: Message[] = [];
  for (const message of messages) {
    const images: Image[] = [];
    for (const image of getImages(message) ?? []) images.push(await loadImage(image, readImage));
    loaded.push(images.length ? ({ ...message, images } as Message) : message);
  }
  return loaded;
}

/** Nothing was sent, so the error must not be billed as a request of unknown cost. */
function throwRequestError(error: unknown): never {
  const { reason, message, detail } =
    error instanceof ApwaError ? error : new ApwaError('StoreUnavailable', 'An image cannot be read.', String(error));
  throw new RequestError(getReasonTraits(reason).isTransient ? 'retry' : 'fail', reason, message, { detail });
}

/** Loads a request's images after it has its permit, so that only requests in flight hold image bytes. */
export function withImageLoading(model: LanguageModel, readImage: ReadImage): LanguageModel {
  return {
    spec: model.spec,
    close: () => model.close(),
    complete: (request, options) =>
      request.messages.some(getImages)
        ? loadImageData(request.messages, readImage).then(
            (messages) => model.complete({ ...request, messages }, options),
            throwRequestError,
          )
        : model.complete(request, options),
  };
}
