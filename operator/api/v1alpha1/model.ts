import { z } from 'zod';
import {
  count,
  freeFormObject,
  httpURL,
  network,
  positiveInteger,
  requireExactlyOne,
  type SecretKeyRef,
  secretKeyRef,
  withRules,
} from './fields.ts';
import { baseStatus } from './status.ts';

const RESERVED_PARAMETERS = ['model', 'messages', 'stream', 'n', 'tools', 'response_format'];

export const requestParameters = freeFormObject.refine(
  (parameters) => !RESERVED_PARAMETERS.some((name) => name in parameters),
  `apwa sets ${RESERVED_PARAMETERS.join(', ')} itself`,
);

const limits = z.strictObject({
  concurrency: positiveInteger
    .max(65_536)
    .optional()
    .describe('The maximum requests in flight. Default: 64, rising to 1,024 while latency does not increase.'),
  requestsPerMinute: positiveInteger.optional().describe('The maximum requests started per minute.'),
  tokensPerMinute: positiveInteger.optional().describe('The maximum tokens per minute.'),
});
export type Limits = z.output<typeof limits>;

const pricing = z.strictObject({
  input: z.number().min(0).describe('The price per million input tokens.'),
  output: z.number().min(0).describe('The price per million output tokens, including reasoning tokens.'),
  cachedInput: z.number().min(0).optional().describe('The price per million cached input tokens. Default: input.'),
  cacheWrite: z
    .number()
    .min(0)
    .optional()
    .describe("The price per million input tokens written to the provider's cache. Default: 1.25 times input."),
  batchDiscount: z
    .number()
    .min(0)
    .max(1)
    .optional()
    .describe('The fraction of the price that is deducted for Batch and Flex responses. Default: 0.5.'),
});
export type Pricing = z.output<typeof pricing>;

const budget = withRules(
  z.strictObject({
    tokens: count.optional().describe('The maximum input and output tokens per period, combined.'),
    cost: z.number().min(0).optional().describe('The maximum cost per period, in the currency of pricing.'),
    period: z.enum(['Day', 'Month']).describe('The calendar period, in UTC.'),
  }),
  {
    cel: 'has(self.tokens) || has(self.cost)',
    isSatisfied: ({ tokens, cost }) => tokens !== undefined || cost !== undefined,
    message: 'set tokens or cost',
  },
);
export type ModelBudget = z.output<typeof budget>;

// These define how the request and the response are framed and encoded.
const RESERVED_HEADERS = [
  'accept-encoding',
  'connection',
  'content-encoding',
  'content-length',
  'content-type',
  'expect',
  'host',
  'keep-alive',
  'transfer-encoding',
  'upgrade',
];

const header = withRules(
  z.strictObject({
    name: z
      .string()
      .max(128)
      .regex(/^[-A-Za-z0-9_.]+$/, 'use letters, digits, "-", "_" and "."')
      .describe("The header's name."),
    value: z
      .string()
      .max(8192)
      .regex(/^[ -~]*$/, 'use printable ASCII')
      .optional()
      .describe("The header's value."),
    secretKeyRef: secretKeyRef.optional().describe("The header's whole value, from a Secret."),
  }),
  requireExactlyOne('value', 'secretKeyRef'),
  {
    cel: `!(self.name.lowerAscii() in ${JSON.stringify(RESERVED_HEADERS)})`,
    isSatisfied: ({ name }) => !RESERVED_HEADERS.includes(name.toLowerCase()),
    message: `name cannot be one of ${RESERVED_HEADERS.join(', ')}`,
  },
);

const headers = withRules(z.array(header).max(32), {
  cel: 'self.all(a, self.exists_one(b, a.name.lowerAscii() == b.name.lowerAscii()))',
  isSatisfied: (items) => new Set(items.map(({ name }) => name.toLowerCase())).size === items.length,
  message: 'names must be unique, in any letter case',
});

const modelFields = z.strictObject({
  baseURL: httpURL.describe(
    'The endpoint, up to but not including /chat/completions, /responses, /messages or /embeddings.',
  ),
  model: z.string().min(1).max(256).describe("The model's id at that endpoint."),
  protocol: z
    .enum(['ChatCompletions', 'Responses', 'AnthropicMessages', 'Embeddings'])
    .optional()
    .describe("The endpoint's wire protocol. Default: ChatCompletions."),
  apiKeySecretRef: secretKeyRef
    .optional()
    .describe('The API key, sent as a bearer token, or as x-api-key with AnthropicMessages.'),
  headers: headers
    .optional()
    .describe('HTTP headers for every request. They replace default headers of the same name.'),
  parameters: requestParameters
    .optional()
    .describe(
      'Request fields such as temperature and max_tokens. Common ChatCompletions names work on every protocol.',
    ),
  structuredOutput: z
    .enum(['Schema', 'SchemaOnly', 'JSON', 'Prompt'])
    .default('Schema')
    .describe(
      'The output format to request: the schema, any JSON, or none. SchemaOnly also omits the schema from the prompt, as Schema does for OpenAI, Azure and Anthropic.',
    ),
  contextWindow: positiveInteger
    .optional()
    .describe('The maximum tokens of the prompt and completion, combined. Longer prompts are not sent.'),
  limits: limits.prefault({}).describe('Concurrency and rate limits, enforced across all jobs and served graphs.'),
  hedgePercent: positiveInteger
    .max(10)
    .optional()
    .describe('Duplicate the slowest requests, up to this percentage of all requests, and use the first response.'),
  pricing: pricing.optional().describe('Token prices, in any one currency. Required for a cost budget.'),
  budget: budget.optional().describe('The maximum spend per period of all jobs and graphs that use this Model.'),
  caBundle: z
    .string()
    .max(65_536)
    .regex(/-----BEGIN CERTIFICATE-----/, 'use certificates in PEM form')
    .optional()
    .describe("PEM certificates to trust for the endpoint and its proxy, replacing the system's certificates."),
  proxyURL: httpURL.optional().describe('An HTTP proxy for the endpoint. Pods may then connect only to the proxy.'),
  network: network.optional(),
  allowAnonymousServing: z
    .boolean()
    .optional()
    .describe('Lets a WorkflowGraph serve this Model to other namespaces with serve.anonymous.'),
});

// They would replace the prompt, or need a stored response.
const RESERVED_PARAMETERS_BY_PROTOCOL: Record<string, string[] | undefined> = {
  Responses: ['input', 'background', 'conversation', 'previous_response_id'],
  AnthropicMessages: ['system'],
};

const checkedModelFields = modelFields.superRefine(({ protocol, parameters = {} }, context) => {
  const name = RESERVED_PARAMETERS_BY_PROTOCOL[protocol ?? '']?.find((reservedName) => reservedName in parameters);
  if (name)
    context.addIssue({
      code: 'custom',
      path: ['parameters', name],
      message: `cannot be set with protocol ${protocol}`,
    });
});

export const modelSpec = withRules(checkedModelFields, {
  cel: '!has(self.budget) || !has(self.budget.cost) || has(self.pricing)',
  isSatisfied: (spec) => spec.budget?.cost === undefined || spec.pricing !== undefined,
  message: 'budget.cost needs pricing',
});
export type ModelSpec = z.output<typeof modelSpec>;

/** Every Secret key that requests to the Model need. */
export function listSecretRefs({ apiKeySecretRef, headers = [] }: ModelSpec): SecretKeyRef[] {
  return [apiKeySecretRef, ...headers.map((item) => item.secretKeyRef)].filter((ref) => ref !== undefined);
}

const modelUsage = z.object({
  periodStart: z.string().describe('The start of the current period.'),
  periodEnd: z.string().describe('The start of the next period.'),
  tokens: count.describe('The input and output tokens, including unconfirmed ones.'),
  cost: z.number().describe('The cost, including the unconfirmed cost.'),
  unconfirmed: z
    .object({
      tokens: count.describe('The worst-case token count.'),
      cost: z.number().describe('The worst-case cost.'),
    })
    .describe('The worst-case usage of requests that reported none, and of pods that exited without a report.'),
});
export type ModelUsage = z.output<typeof modelUsage>;

export const modelStatus = baseStatus.extend({
  usage: modelUsage.optional().describe("The current period's spend against spec.budget."),
});
