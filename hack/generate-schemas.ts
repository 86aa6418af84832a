import { isMap, isScalar, parseDocument, type YAMLMap } from 'yaml';
import { z } from 'zod';
import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import { CPU_QUANTITY, MEMORY_QUANTITY } from '../operator/api/v1alpha1/job.ts';
import { type Kind, KINDS } from '../operator/api/v1alpha1/kinds.ts';
import { PRESENTATION, type Schema } from './generate-crds.ts';

const DRAFT = 'http://json-schema.org/draft-07/schema#';

/** Unlike a CRD's schema, this one rejects unknown fields, so that an editor marks a typo. */
export function buildManifestSchema(kind: Kind): object {
  const manifest = z.strictObject({
    apiVersion: z.literal(API_VERSION),
    kind: z.literal(kind),
    metadata: z.looseObject({ name: z.string() }),
    spec: KINDS[kind].spec,
    status: z.unknown().optional(),
  });
  return z.toJSONSchema(manifest.describe(PRESENTATION[kind].description), { io: 'input', target: 'draft-7' });
}

/** For files with several kinds. Other groups' objects pass. */
export function buildAnyManifestSchema(): object {
  const kinds = Object.keys(KINDS);
  const when = (field: string, value: string, then: object): object => ({
    if: { required: [field], properties: { [field]: { const: value } } },
    // oxlint-disable-next-line unicorn/no-thenable -- JSON Schema's keyword.
    then,
  });
  const allOf = kinds.map((kind) => when('kind', kind, { $ref: `${kind.toLowerCase()}.json` }));
  return { $schema: DRAFT, ...when('apiVersion', API_VERSION, { properties: { kind: { enum: kinds } }, allOf }) };
}

const OBJECT: Schema = { type: 'object' };
const PORTS = { type: 'array', items: { type: 'integer', minimum: 1, maximum: 65_535 } };
// Rejects unknown fields, because a rule with a misspelled `ports` would allow every port.
const EDITOR_EGRESS_RULE = {
  ...OBJECT,
  additionalProperties: false,
  properties: {
    cidr: {
      type: 'string',
      pattern: String.raw`^((\d{1,3}\.){3}\d{1,3}/([12]?\d|3[0-2])|[\da-fA-F]*:[\da-fA-F:.]*/\d{1,3})$`,
    },
    namespaceName: { type: 'string' },
    podLabels: { ...OBJECT, additionalProperties: { type: 'string' } },
    ports: PORTS,
  },
  oneOf: [{ required: ['cidr'] }, { required: ['namespaceName'] }],
};
/** What a default does not show, by the value's path. Any other value has its default's type, and no unknown keys. */
const VALUE_RULES: [RegExp, object][] = [
  [/^\.imagePullPolicy$/, { enum: ['Always', 'IfNotPresent', 'Never'] }],
  [/^\.platform$/, { enum: ['Auto', 'Kubernetes', 'OpenShift'] }],
  [/\.caps\.cpu$/, { type: ['string', 'number'], pattern: CPU_QUANTITY.source, exclusiveMinimum: 0 }],
  [/\.caps\.memory$/, { type: 'string', pattern: MEMORY_QUANTITY.source }],
  [/\.editorEgress$/, { type: 'array', items: EDITOR_EGRESS_RULE }],
  [/\.identityEgress$/, { type: 'array', items: OBJECT }],
  [/\.maxCostPerHour$/, { type: 'number', minimum: 0 }],
  [/\.namespaceQuota$/, { type: 'string', pattern: String.raw`^(Auto|[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?)$` }],
  [/\.logLevel$/, { enum: ['trace', 'debug', 'info', 'warn', 'error', 'fatal', 'silent'] }],
  [/\.retention\.\w+$/, { type: ['integer', 'null'], minimum: 1 }],
  [/\.(operator\.resources|pods\.resources\.\w+)$/, OBJECT],
  [/\.(namespaces|capabilityImages|clusterRanges)$/, { type: 'array', items: { type: 'string' } }],
  [/\.(ports|apiServerPorts)$/, PORTS],
  [/\.imagePullSecrets$/, { type: 'array', items: { ...OBJECT, required: ['name'] } }],
  [
    /\.(labels|podLabels|podAnnotations|nodeSelector|serviceAccountAnnotations)$/,
    { ...OBJECT, additionalProperties: { type: 'string' } },
  ],
  [
    /\.tracing$/,
    { ...OBJECT, additionalProperties: false, properties: { endpoint: { type: 'string' }, network: OBJECT } },
  ],
];

function buildValueSchema(node: unknown, path: string): object {
  const rule = VALUE_RULES.find(([pattern]) => pattern.test(path));
  if (rule) return rule[1];
  if (isMap(node)) return node.items.length ? buildMapSchema(node, path) : OBJECT;
  if (!isScalar(node)) return { type: 'array' };
  return typeof node.value === 'number' ? { type: 'integer', minimum: 1 } : { type: typeof node.value };
}

function buildMapSchema(map: YAMLMap, path: string): Schema {
  const fields = map.items.map(({ key, value }, i) => {
    const { value: name, commentBefore } = key as { value: string; commentBefore?: string };
    // The parser gives the first key's comment to the map.
    const comment = commentBefore ?? (i === 0 ? map.commentBefore : undefined);
    return [
      name,
      { description: comment?.replaceAll('\n', '').trim(), ...buildValueSchema(value, `${path}.${name}`) },
    ] as const;
  });
  return { ...OBJECT, additionalProperties: false, properties: Object.fromEntries(fields) };
}

export function buildValuesSchema(values: string): object {
  const schema = buildMapSchema(parseDocument(values).contents as YAMLMap, '');
  // Helm gives a subchart these two.
  return {
    $schema: DRAFT,
    ...schema,
    properties: { ...schema.properties, global: OBJECT, enabled: { type: 'boolean' } },
  };
}
