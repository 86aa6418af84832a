import { readdir, readFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { type Document, isMap, isNode, isPair, isScalar, LineCounter, parseAllDocuments, visit } from 'yaml';
import { z } from 'zod';
import { ValidationError } from '../api/errors.ts';
import { API_VERSION, GROUP, objectName } from '../api/v1alpha1/fields.ts';
import { type Kind, KINDS, type Resource } from '../api/v1alpha1/kinds.ts';

const MAX_SHOWN_ERRORS = 10;

const metadata = z.looseObject({ name: objectName });
const stringEntries = z.record(z.string().regex(/^(?!\.\.?$)[\w.-]+$/), z.string()).optional();
const secretOrConfigMap = z.object({
  metadata,
  data: stringEntries,
  stringData: stringEntries,
  binaryData: stringEntries,
});

// hack/build-types.mjs declares these three without Zod for the package. The library may import no other type from here.
export type SpecInputs = { [K in Kind]: z.input<(typeof KINDS)[K]['spec']> };
export type Specs = { [K in Kind]: z.output<(typeof KINDS)[K]['spec']> };
export type Statuses = { [K in Kind]: z.output<(typeof KINDS)[K]['status']> };

/** Values by Secret name and key. */
export type SecretValues = Record<string, Record<string, string | undefined>>;

type Path = PropertyKey[];
type FilesByObject = Map<string, Record<string, Buffer>>;

function decodeEntries(entries: Record<string, string> | undefined, encoding: BufferEncoding): Record<string, Buffer> {
  return Object.fromEntries(Object.entries(entries ?? {}).map(([key, value]) => [key, Buffer.from(value, encoding)]));
}

function findOffset(document: Document, path: Path): number {
  for (let depth = path.length; depth > 0; depth--) {
    const parent = document.getIn(path.slice(0, depth - 1), true);
    const node = isMap(parent)
      ? parent.items.find(({ key }) => isScalar(key) && key.value === path[depth - 1])?.key
      : document.getIn(path.slice(0, depth), true);
    if (isNode(node) && node.range) return node.range[0];
  }
  return document.contents?.range?.[0] ?? 0;
}

function listFieldErrors(issue: z.core.$ZodIssue): { path: Path; message: string }[] {
  if (issue.code === 'unrecognized_keys')
    return issue.keys.map((key) => ({ path: [...issue.path, key], message: 'unknown field' }));
  const { path, message } = issue;
  if (message.endsWith('received undefined')) return [{ path, message: 'required' }];
  return [{ path, message: /expected string/.test(message) ? `${message}. Put it in quotes` : message }];
}

/** An id of 17 digits or more would be rounded by YAML's numbers. */
function keepLongIntegers(document: Document): void {
  visit(document, {
    Scalar(key, node, ancestors) {
      const isLong = key !== 'key' && typeof node.value === 'number' && /^-?[1-9]\d{15,}$/.test(node.source ?? '');
      if (isLong && ancestors.some((pair) => isPair(pair) && String(pair.key) === 'inline'))
        node.value = JSON.rawJSON(node.source!);
    },
  });
}

async function listManifestFiles(path: string): Promise<string[]> {
  if (!(await stat(path)).isDirectory()) return [path];
  const names = (await readdir(path)).sort();
  return names.filter((name) => /\.(ya?ml|json)$/i.test(name)).map((name) => join(path, name));
}

/** The resources of one command. As with kubectl, a later object replaces an earlier one of the same kind and name. */
export class Manifests {
  readonly configMaps: FilesByObject = new Map();
  readonly #secrets: FilesByObject = new Map();
  readonly #resources = new Map<string, Resource<Kind>>();
  readonly #sourceLocations = new Map<string, string>();
  readonly #errors: string[] = [];

  /** Reads files and directories, then `resources`, which it modifies. The path "-" means `stdin` if that is given. */
  static async read(
    paths: readonly string[],
    { resources = [], stdin }: { resources?: unknown[]; stdin?: () => AsyncIterable<Uint8Array> } = {},
  ): Promise<Manifests> {
    const manifests = new Manifests();
    const decoder = new TextDecoder();
    for (const path of paths) {
      try {
        if (path === '-' && stdin) manifests.#parseFile(path, decoder.decode(await buffer(stdin())));
        else
          for (const file of await listManifestFiles(path))
            manifests.#parseFile(file, decoder.decode(await readFile(file)));
      } catch (error) {
        manifests.#errors.push(`${path}: ${(error as Error).message}`);
      }
    }
    resources.forEach((resource, index) => manifests.#addDocument(resource, () => `resources[${index}]`));
    if (manifests.#errors.length)
      throw new ValidationError('InvalidManifest', manifests.#errors.slice(0, MAX_SHOWN_ERRORS).join('\n'));
    return manifests;
  }

  #parseFile(file: string, text: string): void {
    const source = text.replace(/\r\n?/g, '\n');
    const lineCounter = new LineCounter();
    const getLocation = (offset: number): string => `${file}:${lineCounter.linePos(offset).line}`;
    // Pretty errors quote the line, which may hold a key.
    for (const document of parseAllDocuments(source, {
      lineCounter,
      prettyErrors: false,
      merge: true,
      logLevel: 'error',
    })) {
      const [error] = document.errors;
      if (error) this.#errors.push(`${getLocation(error.pos[0])}: ${error.message}`);
      else {
        keepLongIntegers(document);
        this.#addDocument(document.toJS(), (path) => getLocation(findOffset(document, path)));
      }
    }
  }

  #addDocument(value: unknown, getLocation: (path: Path) => string): void {
    if (value === null) return;
    const { apiVersion, kind, items } = value as { apiVersion?: unknown; kind?: unknown; items?: unknown };
    const parseWithSchema = <S extends z.ZodType>(schema: S): z.output<S> | undefined => {
      // As the API server does, treat a null field as absent.
      for (const { path } of schema.safeParse(value).error?.issues ?? []) {
        const parent = path.slice(0, -1).reduce((inner: unknown, key) => Reflect.get(Object(inner), key), value);
        const field = path.at(-1);
        if (typeof field === 'string' && Reflect.get(Object(parent), field) === null)
          Reflect.deleteProperty(parent as object, field);
      }
      const parsed = schema.safeParse(value);
      for (const { path, message } of parsed.error?.issues.flatMap(listFieldErrors) ?? []) {
        this.#errors.push(`${getLocation(path)}: ${z.core.toDotPath(path)}: ${message}`);
      }
      return parsed.data;
    };

    if (kind === 'List' && Array.isArray(items)) {
      items.forEach((item, index) => this.#addDocument(item, (path) => getLocation(['items', index, ...path])));
    } else if (kind === 'Secret' || kind === 'ConfigMap') {
      const { metadata: meta, data, stringData, binaryData } = parseWithSchema(secretOrConfigMap) ?? {};
      if (!meta) return;
      if (kind === 'Secret')
        this.#secrets.set(meta.name, { ...decodeEntries(data, 'base64'), ...decodeEntries(stringData, 'utf8') });
      else this.configMaps.set(meta.name, { ...decodeEntries(data, 'utf8'), ...decodeEntries(binaryData, 'base64') });
    } else if (typeof kind === 'string' && Object.hasOwn(KINDS, kind)) {
      const { spec } = KINDS[kind as Kind];
      const fields = {
        apiVersion: z.literal(API_VERSION),
        kind: z.string(),
        metadata,
        spec,
        status: z.unknown().optional(),
      };
      const resource = parseWithSchema(z.strictObject(fields)) as Resource<Kind> | undefined;
      if (resource) this.#addResource({ ...resource, status: undefined }, getLocation([]));
    } else if (typeof kind !== 'string' || typeof apiVersion !== 'string' || apiVersion.startsWith(GROUP)) {
      this.#errors.push(
        `${getLocation(['kind'])}: expected an apiVersion and one of the kinds ${Object.keys(KINDS).join(', ')}`,
      );
    }
  }

  #addResource(resource: Resource<Kind>, sourceLocation: string): void {
    const id = `${resource.kind}/${resource.metadata.name}`;
    this.#resources.set(id, resource);
    this.#sourceLocations.set(id, sourceLocation);
  }

  get<K extends Kind>(kind: K, name: string): Resource<K> | undefined {
    return this.#resources.get(`${kind}/${name}`) as Resource<K> | undefined;
  }

  require<K extends Kind>(kind: K, name: string, referrer: string): Resource<K> {
    const resource = this.get(kind, name);
    if (resource) return resource;
    throw new ValidationError(
      `${kind}Missing`,
      `${referrer} needs ${kind} "${name}", which is not among the manifests.`,
    );
  }

  list<K extends Kind>(kind?: K): Resource<K>[] {
    return [...this.#resources.values()].filter((resource) => !kind || resource.kind === kind) as Resource<K>[];
  }

  /** A value in `overrides` takes precedence over a Secret among the manifests. */
  readSecret(name: string, key: string, overrides: SecretValues): string | undefined {
    const override = overrides[name]?.[key];
    return typeof override === 'string' ? override : this.#secrets.get(name)?.[key]?.toString();
  }

  /** The file, line, kind and name of an object, to put before a message about it. */
  getSourceLocation({ kind, metadata: { name } }: Resource<Kind>): string {
    return `${this.#sourceLocations.get(`${kind}/${name}`)}: ${kind} "${name}"`;
  }
}
