import { createReadStream } from 'node:fs';
import { rm, stat } from 'node:fs/promises';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import {
  AbortMultipartUploadCommand,
  DeleteObjectCommand,
  GetObjectCommand,
  HeadObjectCommand,
  ListMultipartUploadsCommand,
  type ListObjectsV2Output,
  paginateListObjectsV2,
  PutObjectCommand,
  S3Client,
  type S3ClientConfig,
  S3ServiceException,
} from '@aws-sdk/client-s3';
import { Upload } from '@aws-sdk/lib-storage';
import pLimit from 'p-limit';
import { ApwaError, getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import type { S3Location } from '../api/v1alpha1/table.ts';
import { downloadToFile } from './file-system.ts';
import { KeyWriteLimiter } from './key-write-limiter.ts';
import { keys } from './keys.ts';
import { type Backend, type ByteRange, checkKey, isKeyPrefix } from './store.ts';

// S3 allows at most 10,000 parts, and each but the last must have at least 5 MiB.
const MAX_PARTS = 10_000;
const PART_BYTES = 8 * 2 ** 20;
const PARALLEL_DELETES = 16;

const activeUploads = new Set<{ Key: string }>();
const writeLimiters = new WeakMap<S3Client, KeyWriteLimiter>();

/**
 * Resolves to undefined on the error `ignoredErrorName`. Any other error is transient, since no user input causes it.
 */
async function callS3<T>(request: Promise<T>, ignoredErrorName?: string): Promise<T | undefined> {
  try {
    return await request;
  } catch (error) {
    const isServiceError = error instanceof S3ServiceException;
    if (isServiceError && error.name === ignoredErrorName) return undefined;
    const cause = isServiceError
      ? `It returned HTTP ${error.$metadata.httpStatusCode} ${error.name}.`
      : getPublicErrorInfo(error).message;
    throw new ApwaError('StoreUnavailable', `Cannot use the store's bucket. ${cause} Check the chart's store.s3.`);
  }
}

export class BucketStore implements Backend {
  readonly #client: S3Client;
  readonly #bucket: string;
  readonly #root: string;

  /** `root` is empty or ends in "/". */
  constructor(client: S3Client, bucket: string, root: string) {
    this.#client = client;
    this.#bucket = bucket;
    this.#root = root;
  }

  #getLocation(key: string): { Bucket: string; Key: string } {
    return { Bucket: this.#bucket, Key: this.#root + checkKey(key) };
  }

  withPrefix(keyPrefix: string): Backend {
    return new BucketStore(this.#client, this.#bucket, this.#getLocation(keyPrefix).Key);
  }

  open(key: string, range?: ByteRange): Promise<Readable | undefined> {
    const Range = range && `bytes=${range.start}-${range.end}`;
    const body = this.#client.send(new GetObjectCommand({ ...this.#getLocation(key), Range })).then(
      ({ Body }) => Body as Readable,
      (error: unknown) => {
        if (error instanceof S3ServiceException && error.$metadata.httpStatusCode === 416) return Readable.from([]);
        throw error;
      },
    );
    // A missing bucket is a 404 too, and must not read as a missing blob.
    return callS3(body, 'NoSuchKey');
  }

  async get(key: string, range?: ByteRange): Promise<Buffer | undefined> {
    const body = await this.open(key, range);
    return body && callS3(buffer(body));
  }

  async fetchFile(key: string, scratchDirectory: string): Promise<string | undefined> {
    const body = await this.open(key);
    return body && downloadToFile(body, key, scratchDirectory);
  }

  async has(key: string): Promise<boolean> {
    return (await this.getSize(key)) !== undefined;
  }

  async getSize(key: string): Promise<number | undefined> {
    const head = await callS3(this.#client.send(new HeadObjectCommand(this.#getLocation(key))), 'NotFound');
    return head && (head.ContentLength ?? 0);
  }

  async sumSizes(keyPrefix: string): Promise<number> {
    let bytes = 0;
    await this.#readPages(keyPrefix, undefined, ({ Contents = [] }) => {
      for (const { Size = 0 } of Contents) bytes += Size;
    });
    return bytes;
  }

  #runWrite<T>(key: string, write: () => Promise<T>): Promise<T> {
    const limiter = writeLimiters.getOrInsertComputed(this.#client, () => new KeyWriteLimiter());
    return limiter.runWrite(this.locate(key), write);
  }

  async put(key: string, data: Uint8Array | string): Promise<void> {
    const params = { ...this.#getLocation(key), Body: Buffer.from(data) };
    await callS3(this.#runWrite(key, () => this.#client.send(new PutObjectCommand(params))));
  }

  putFile(key: string, path: string): Promise<void> {
    return this.#upload(key, path);
  }

  /** A write that conflicts with a concurrent one fails with HTTP 409, and the caller retries it. */
  addFile(key: string, path: string): Promise<void> {
    return this.#upload(key, path, '*');
  }

  async #upload(key: string, path: string, IfNoneMatch?: '*'): Promise<void> {
    const partSize = Math.max(PART_BYTES, Math.ceil((await stat(path)).size / MAX_PARTS));
    const upload = this.#runWrite(key, () => {
      const params = { ...this.#getLocation(key), IfNoneMatch, Body: createReadStream(path) };
      activeUploads.add(params);
      return new Upload({ client: this.#client, params, partSize }).done().finally(() => activeUploads.delete(params));
    });
    await callS3(upload, 'PreconditionFailed');
    await rm(path);
  }

  async #readPages(
    keyPrefix: string,
    Delimiter: '/' | undefined,
    onPage: (page: ListObjectsV2Output) => void,
  ): Promise<void> {
    const { Bucket, Key: Prefix } = this.#getLocation(keyPrefix);
    const readAllPages = async (): Promise<void> => {
      for await (const page of paginateListObjectsV2({ client: this.#client }, { Bucket, Prefix, Delimiter }))
        onPage(page);
    };
    await callS3(readAllPages());
  }

  async #listKeys(keyPrefix: string, delimiter?: '/'): Promise<string[]> {
    const objectKeys: string[] = [];
    await this.#readPages(keyPrefix, delimiter, (page) => {
      objectKeys.push(...(page.CommonPrefixes ?? []).map((common) => common.Prefix!));
      // Consoles and copy tools create empty objects as directory placeholders.
      objectKeys.push(...(page.Contents ?? []).map(({ Key }) => Key!).filter((key) => !isKeyPrefix(key)));
    });
    // Not every kind of bucket lists in order.
    return objectKeys.map((key) => key.slice(this.#root.length)).sort();
  }

  list(prefix: string): Promise<string[]> {
    return this.#listKeys(prefix);
  }

  async listChildren(keyPrefix: string): Promise<string[]> {
    return (await this.#listKeys(keyPrefix, '/')).map((key) => key.slice(keyPrefix.length));
  }

  async delete(key: string): Promise<void> {
    await callS3(this.#runWrite(key, () => this.#client.send(new DeleteObjectCommand(this.#getLocation(key)))));
  }

  async quarantine(key: string, scratchDirectory: string): Promise<void> {
    const path = await this.fetchFile(key, scratchDirectory);
    if (!path) return;
    await this.addFile(keys.quarantined(key), path);
    await this.delete(key);
  }

  locate(key: string): string {
    return `s3://${this.#bucket}/${this.#getLocation(key).Key}`;
  }

  /** Deletes each key separately, because servers disagree on the checksum that DeleteObjects requires. */
  async erase(keyOrPrefix: string): Promise<void> {
    const erasedKeys = isKeyPrefix(keyOrPrefix) ? await this.list(keyOrPrefix) : [keyOrPrefix];
    await pLimit(PARALLEL_DELETES).map(erasedKeys, (key) => this.delete(key));
  }

  /** Lists the whole bucket's uploads, because MinIO treats `Prefix` as a complete key. */
  async eraseIncompleteWrites(): Promise<void> {
    const Bucket = this.#bucket;
    let cursor: { KeyMarker?: string; UploadIdMarker?: string } | undefined = {};
    while (cursor) {
      const request: ListMultipartUploadsCommand = new ListMultipartUploadsCommand({ Bucket, ...cursor });
      const page = (await callS3(this.#client.send(request)))!;
      for (const { Key, UploadId } of page.Uploads ?? []) {
        if (!Key!.startsWith(this.#root) || activeUploads.values().some((upload) => upload.Key === Key)) continue;
        await callS3(this.#client.send(new AbortMultipartUploadCommand({ Bucket, Key, UploadId })), 'NoSuchUpload');
      }
      cursor = page.IsTruncated
        ? { KeyMarker: page.NextKeyMarker, UploadIdMarker: page.NextUploadIdMarker }
        : undefined;
    }
  }
}

type S3Connection = Pick<S3Location, 'endpoint' | 'region' | 'secretName' | 'serviceAccountName'>;
type ReadSecret = (name: string, key: string) => Promise<string | undefined>;

const CREDENTIAL_KEYS = ['AWS_ACCESS_KEY_ID', 'AWS_SECRET_ACCESS_KEY', 'AWS_SESSION_TOKEN'];
// The SDK refreshes credentials five minutes before they expire, so a rotated key is in use within a minute.
const CREDENTIAL_TTL_MS = 360_000;

function createSecretProvider(name: string, readSecret: ReadSecret): S3ClientConfig['credentials'] {
  return async () => {
    const values = await Promise.all(CREDENTIAL_KEYS.map(async (key) => (await readSecret(name, key))?.trim()));
    const [accessKeyId, secretAccessKey, sessionToken] = values;
    if (!accessKeyId || !secretAccessKey)
      throw new ValidationError(
        'KeyMissing',
        `Secret ${name} needs the keys ${CREDENTIAL_KEYS[0]} and ${CREDENTIAL_KEYS[1]}.`,
      );
    return { accessKeyId, secretAccessKey, sessionToken, expiration: new Date(Date.now() + CREDENTIAL_TTL_MS) };
  };
}

/** Never uses the SDK's default provider chain, which falls back to the node's IAM role. */
async function resolveCredentials(connection: S3Connection, readSecret: ReadSecret): Promise<S3ClientConfig> {
  const { secretName, serviceAccountName, region } = connection;
  if (secretName) return { credentials: createSecretProvider(secretName, readSecret) };
  if (!serviceAccountName) {
    return {
      credentials: { accessKeyId: '', secretAccessKey: '' },
      signer: { sign: (request) => Promise.resolve(request) },
    };
  }
  if (process.env.AWS_WEB_IDENTITY_TOKEN_FILE) {
    const { fromTokenFile } = await import('@aws-sdk/credential-provider-web-identity');
    return { credentials: fromTokenFile({ clientConfig: { region } }) };
  }
  if (process.env.AWS_CONTAINER_CREDENTIALS_FULL_URI) {
    return { credentials: (await import('@aws-sdk/credential-provider-http')).fromHttp() };
  }
  throw new ValidationError(
    'KeyMissing',
    `ServiceAccount ${serviceAccountName} brings no workload identity here. Bind it to a role, or set secretName.`,
  );
}

export async function createS3Client(connection: S3Connection, readSecret: ReadSecret): Promise<S3Client> {
  const { endpoint, region } = connection;
  return new S3Client({
    ...(await resolveCredentials(connection, readSecret)),
    region,
    endpoint,
    forcePathStyle: endpoint !== undefined,
    followRegionRedirects: true,
    // The environment must not redirect the data, and the "auto" mode would ask the instance metadata service.
    ignoreConfiguredEndpointUrls: true,
    defaultsMode: 'standard',
    // Many S3-compatible servers reject the newer checksums.
    requestChecksumCalculation: 'WHEN_REQUIRED',
    responseChecksumValidation: 'WHEN_REQUIRED',
    requestHandler: { connectionTimeout: 10_000, socketTimeout: 120_000 },
  });
}
