import { createReadStream, createWriteStream } from 'node:fs';
import { posix } from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { GetObjectCommand, paginateListObjectsV2, type S3Client, S3ServiceException } from '@aws-sdk/client-s3';
import { Upload } from '@aws-sdk/lib-storage';
import { ApwaError, ValidationError } from '../api/errors.ts';
import type { S3Location } from '../api/v1alpha1/table.ts';
import { createS3Client } from '../store/bucket.ts';
import type { SourceFile } from './formats/file.ts';
import { parseGlob, selectDirectory, sortByNaturalOrder } from './glob.ts';
import type { SourceAccess } from './sources.ts';
import { createUnreachableError, isTransientStatus } from './url.ts';

const PARALLEL_DOWNLOADS = 8;

function translateS3Error(error: unknown, { bucket, key, endpoint }: S3Location): ApwaError {
  if (error instanceof ApwaError) return error;
  if (!(error instanceof S3ServiceException))
    return createUnreachableError(endpoint ? new URL(endpoint).host : 'AWS', error);
  const status = error.$metadata.httpStatusCode ?? 500;
  const isDenied = status === 401 || status === 403;
  const advice = isDenied
    ? 'Check secretName or serviceAccountName, and its permissions.'
    : 'Check bucket, key and region.';
  const ErrorClass = isTransientStatus(status) ? ApwaError : ValidationError;
  return new ErrorClass('S3Refused', `S3 returned ${error.name} for s3://${bucket}/${key}. ${advice}`, error.message);
}

async function withClient<T>(
  location: S3Location,
  access: SourceAccess,
  operation: (client: S3Client) => Promise<T>,
): Promise<T> {
  const client = await createS3Client(location, (name, key) => access.readSecret(name, key));
  try {
    return await operation(client);
  } catch (error) {
    throw translateS3Error(error, location);
  } finally {
    client.destroy();
  }
}

async function listObjects(client: S3Client, { bucket, key }: S3Location): Promise<{ key: string; name: string }[]> {
  const selection = parseGlob(key) ?? (key.endsWith('/') ? selectDirectory(key.slice(0, -1)) : undefined);
  if (!selection) return [{ key, name: posix.basename(key) }];
  const prefix = selection.base && `${selection.base}/`;
  const request = { Bucket: bucket, Prefix: prefix, Delimiter: selection.depth === 1 ? '/' : undefined };
  const objects: { key: string; name: string }[] = [];
  for await (const page of paginateListObjectsV2({ client }, request)) {
    for (const { Key = '' } of page.Contents ?? []) {
      const name = Key.slice(prefix.length);
      if (!Key.endsWith('/') && selection.matches(name)) objects.push({ key: Key, name });
    }
  }
  return sortByNaturalOrder(objects, `s3://${bucket}/${key}`);
}

export function downloadObjects(
  location: S3Location,
  access: SourceAccess,
  createPath: () => string,
): Promise<SourceFile[]> {
  return withClient(location, access, async (client) => {
    const files = (await listObjects(client, location)).map((object) => ({ ...object, path: createPath() }));
    const pendingFiles = files.toReversed();
    const downloadPending = async (): Promise<void> => {
      for (let file; (file = pendingFiles.pop());) {
        const { Body } = await client.send(new GetObjectCommand({ Bucket: location.bucket, Key: file.key }));
        await pipeline(Body as Readable, createWriteStream(file.path));
      }
    };
    await Promise.all(Array.from({ length: PARALLEL_DOWNLOADS }, downloadPending)).finally(() =>
      pendingFiles.splice(0),
    );
    return files;
  });
}

/** An object appears only when its last part has arrived, and a failed upload is aborted. */
export function uploadObject(location: S3Location, access: SourceAccess, path: string): Promise<void> {
  return withClient(location, access, async (client) => {
    const params = { Bucket: location.bucket, Key: location.key, Body: createReadStream(path) };
    await new Upload({ client, params, partSize: 16 * 2 ** 20 }).done();
  });
}
