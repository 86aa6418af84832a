import { z } from 'zod';
import type { Reason } from '../reasons.ts';

export const GROUP = 'apwa.dev';
export const VERSION = 'v1alpha1';
export const API_VERSION = `${GROUP}/${VERSION}`;

/** On an AgentJob: the id of a finished run to retry. */
export const RETRY_ANNOTATION = `${GROUP}/retry`;

/** On a WorkflowGraph: a copy of the optimized DAG. */
export const OPTIMIZED_DAG_ANNOTATION = `${GROUP}/optimized-dag`;

/** The id of the plan, or of the optimized graph, that a user approves. */
export const APPROVED_PLAN_ANNOTATION = `${GROUP}/approved-plan`;

/** One validation rule in two forms: the API server evaluates `cel`, and local validation calls `isSatisfied`. */
export interface Rule<T> {
  cel: string;
  isSatisfied: (value: T) => boolean;
  message: string;
}

export function withRules<S extends z.ZodType>(schema: S, ...rules: Rule<z.output<S>>[]): S {
  return rules
    .reduce((refined, { isSatisfied, message }) => refined.refine(isSatisfied, { message }), schema)
    .meta({ ...schema.meta(), 'x-kubernetes-validations': rules.map(({ cel, message }) => ({ rule: cel, message })) });
}

export function requireExactlyOne<T extends object>(...fields: (keyof T & string)[]): Rule<T> {
  return {
    cel: `[${fields.map((field) => `has(self.${field})`).join(', ')}].filter(set, set).size() == 1`,
    isSatisfied: (value) => fields.filter((field) => value[field] !== undefined).length === 1,
    message: `set exactly one of ${fields.join(', ')}`,
  };
}

export function requireDependentField<T extends object>(
  field: keyof T & string,
  requiredField: keyof T & string,
): Rule<T> {
  return {
    cel: `!has(self.${field}) || has(self.${requiredField})`,
    isSatisfied: (value) => value[field] === undefined || value[requiredField] !== undefined,
    message: `${field} needs ${requiredField}`,
  };
}

export function requireUniqueNames<T extends { name: string }>(): Rule<T[]> {
  return {
    cel: 'self.all(a, self.exists_one(b, a.name == b.name))',
    isSatisfied: (items) => new Set(items.map((item) => item.name)).size === items.length,
    message: 'names must be unique',
  };
}

export const objectName = z
  .string()
  .max(253)
  .regex(/^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$/, 'use lower-case letters, digits, "-" and "."');

export const stepName = z
  .string()
  .max(63)
  .regex(/^[A-Za-z0-9][-A-Za-z0-9_]*$/, 'use letters, digits, "-" and "_"');

/** A DataTable or a step. */
export const inputName = z.string().min(1).max(253);
export const columnName = z.string().min(1).max(256);
export const sqlText = z.string().min(1).max(65_536);
export const count = z.int().min(0);
export const positiveInteger = z.int().min(1);

/** An object with user-defined keys, which the API server must not prune. */
export const freeFormObject = z.record(z.string(), z.unknown());

const UNIT_MS: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000 };

export const duration = z
  .string()
  .max(32)
  .regex(/^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$/, 'use a duration such as 30s, 10m or 1h30m');

export function parseDurationMs(text: string): number {
  return [...text.matchAll(/([\d.]+)(ms|s|m|h)/g)].reduce(
    (sum, [, amount, unit]) => sum + Number(amount) * UNIT_MS[unit!]!,
    0,
  );
}

export const secretKeyRef = z.strictObject({
  name: objectName.describe('The Secret, in the same namespace.'),
  key: z.string().min(1).max(253).describe('The key within the Secret.'),
  optional: z.boolean().optional().describe('Continue without the value if the Secret or key is missing.'),
});
export type SecretKeyRef = z.output<typeof secretKeyRef>;

const labels = z.record(z.string(), z.string());

const egressRule = withRules(
  z.strictObject({
    cidr: z.string().max(64).optional().describe('An IP address range, such as 10.2.0.0/16.'),
    namespaceName: objectName.optional().describe('Allow the pods of this namespace.'),
    podLabels: labels.optional().describe('Allow only the pods in namespaceName that have these labels.'),
    ports: z.array(positiveInteger.max(65_535)).min(1).max(32).describe('The TCP ports to allow.'),
  }),
  requireExactlyOne('cidr', 'namespaceName'),
  requireDependentField('podLabels', 'namespaceName'),
);
export type EgressRule = z.output<typeof egressRule>;

export const network = z
  .strictObject({ egress: z.array(egressRule).max(32).optional().describe('Additional destinations to allow.') })
  .describe("The destinations that pods may connect to, in addition to the URL's own host.");

export const httpURL = z
  .string()
  .max(2048)
  .regex(/^https?:\/\/[^\s/@]+(\/\S*)?$/, 'use an http:// or https:// URL without a user name or password');

/** Only the operator writes these, so any string is stored. */
export const reason = z.string().describe('The cause, as a CamelCase identifier.') as z.ZodType as z.ZodType<Reason>;
