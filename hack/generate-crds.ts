import { z } from 'zod';
import { GROUP, VERSION } from '../operator/api/v1alpha1/fields.ts';
import { type Kind, KINDS } from '../operator/api/v1alpha1/kinds.ts';

export interface Schema {
  type?: string;
  description?: string;
  default?: unknown;
  enum?: string[];
  required?: string[];
  properties?: Record<string, Schema>;
  items?: Schema;
  additionalProperties?: Schema | boolean;
  'x-kubernetes-validations'?: { rule: string; message: string }[];
  [keyword: string]: unknown;
}

const column = (name: string, jsonPath: string, type: string = 'string', priority?: number): object => ({
  name,
  type,
  jsonPath,
  priority,
});
const buildReadyPath = (field: string): string => `.status.conditions[?(@.type=="Ready")].${field}`;

export const PRESENTATION: Record<Kind, { description: string; shortNames: string[]; columns: object[] }> = {
  Model: {
    description: "A model at a provider's endpoint, with its key, parameters, limits and prices.",
    shortNames: ['mdl'],
    columns: [
      column('Model', '.spec.model'),
      column('URL', '.spec.baseURL', 'string', 1),
      column('Tokens', '.status.usage.tokens', 'integer', 1),
      column('Cost', '.status.usage.cost', 'number', 1),
    ],
  },
  DataTable: {
    description: 'A name for an immutable table version: loaded from a source, derived by SQL or published by a job.',
    shortNames: ['dt'],
    columns: [column('Rows', '.status.rows', 'integer'), column('Digest', '.status.digest', 'string', 1)],
  },
  SubtaskTemplate: {
    description: 'One kind of work: a prompt with placeholders, and the shape of its answer.',
    shortNames: ['stt'],
    columns: [column('Model', '.spec.model')],
  },
  WorkflowGraph: {
    description:
      'A DAG of agent calls, served as an OpenAI-compatible endpoint and optimized for a shorter critical path.',
    shortNames: ['wg'],
    columns: [
      column('Serving', '.status.serving'),
      column('Before (ms)', '.status.optimization.before.p50Ms', 'integer'),
      column('After (ms)', '.status.optimization.after.p50Ms', 'integer'),
      column('URL', '.status.url', 'string', 1),
    ],
  },
  Capability: {
    description: 'A tool server image, with a description for the manager and the network that it may reach.',
    shortNames: ['cap'],
    columns: [column('Image', '.spec.image'), column('Tools', '.status.tools', 'string', 1)],
  },
  AgentJob: {
    description: 'Work to finish, as steps over tables. Its outputs become DataTables.',
    shortNames: ['aj'],
    columns: [
      column('Succeeded', '.status.progress.succeeded', 'integer'),
      column('Failed', '.status.progress.failed', 'integer'),
      column('Total', '.status.progress.total', 'integer'),
      column('Cost', '.status.progress.usage.cost', 'number'),
      column('Unconfirmed', '.status.progress.unconfirmed.cost', 'number'),
      column('Outdated', '.status.conditions[?(@.type=="Outdated")].status', 'string', 1),
      column('Seconds left', '.status.progress.secondsLeft', 'integer', 1),
    ],
  },
};

/** JSON Schema as the API server takes it. It prunes unknown fields itself, except where the keys are the user's. */
function structural({ additionalProperties, properties, items, ...rest }: Schema): Schema {
  const { $schema: _, propertyNames: __, ...schema } = rest;
  if (schema.maximum === Number.MAX_SAFE_INTEGER) delete schema.maximum;
  if (schema.minimum === Number.MIN_SAFE_INTEGER) delete schema.minimum;
  if (items) return { ...schema, items: structural(items) };
  if (properties) {
    const fields = Object.entries(properties).map(([name, field]) => [name, structural(field)] as const);
    return { ...schema, properties: Object.fromEntries(fields) };
  }
  if (typeof additionalProperties !== 'object') return schema;
  return additionalProperties.type
    ? { ...schema, additionalProperties: structural(additionalProperties) }
    : { ...schema, 'x-kubernetes-preserve-unknown-fields': true };
}

export function buildCrdSchema(type: z.ZodType): Schema {
  return structural(z.toJSONSchema(type, { io: 'input', target: 'draft-7' }) as Schema);
}

export function buildCrd(kind: Kind): object {
  const { plural, spec, status } = KINDS[kind];
  const { description, shortNames, columns } = PRESENTATION[kind];
  const properties = {
    spec: { description: 'The desired state.', ...buildCrdSchema(spec) },
    // kstatus takes an object with no status for healthy.
    status: {
      description: 'What the operator has seen.',
      default: { observedGeneration: -1 },
      ...buildCrdSchema(status),
    },
  };
  const version = {
    name: VERSION,
    served: true,
    storage: true,
    subresources: { status: {} },
    additionalPrinterColumns: [
      column('Ready', buildReadyPath('status')),
      column('Status', buildReadyPath('reason')),
      ...columns,
      column('Age', '.metadata.creationTimestamp', 'date'),
      column('Message', buildReadyPath('message'), 'string', 1),
    ],
    schema: { openAPIV3Schema: { type: 'object', description, required: ['spec'], properties } },
  };
  return {
    apiVersion: 'apiextensions.k8s.io/v1',
    kind: 'CustomResourceDefinition',
    metadata: { name: `${plural}.${GROUP}` },
    spec: {
      group: GROUP,
      scope: 'Namespaced',
      names: { kind, plural, singular: kind.toLowerCase(), shortNames, categories: ['apwa'] },
      versions: [version],
    },
  };
}
