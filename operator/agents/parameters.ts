import type { ModelSpec } from '../api/v1alpha1/model.ts';

export const OUTPUT_LIMIT_NAMES = ['max_completion_tokens', 'max_output_tokens', 'max_tokens'];

/**
 * Returns `spec` with a template's `parameters` merged over its own. The output token limit keeps the name that `spec`
 * uses, because an endpoint may accept only that one, and one template can run on several Models.
 */
export function mergeParameters(spec: ModelSpec, parameters: Record<string, unknown> | undefined): ModelSpec {
  if (!parameters) return spec;
  const merged = { ...spec.parameters, ...parameters };
  const templateName = OUTPUT_LIMIT_NAMES.find((name) => name in parameters);
  const modelName = OUTPUT_LIMIT_NAMES.find((name) => name in (spec.parameters ?? {}));
  if (templateName && modelName) {
    for (const name of OUTPUT_LIMIT_NAMES) delete merged[name];
    merged[modelName] = parameters[templateName];
  }
  return { ...spec, parameters: merged };
}
