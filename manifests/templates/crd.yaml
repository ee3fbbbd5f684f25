{{- /*
Not in crds/, which Helm 4 applies over the copy that another project may have installed. A CRD that
someone else made is left alone, and ours outlasts the release, since it holds every such object.
*/}}
{{- $files := list "devices" }}
{{- if dig "installCrd" false (.Values.elasticQuota | default dict) }}
{{- $files = append $files "elasticquotas" }}
{{- end }}
{{- if dig "installTreeCrd" false (.Values.elasticQuota | default dict) }}
{{- $files = append $files "elasticquotas-tree" }}
{{- end }}
{{- range $file := $files }}
{{- $crd := $.Files.Get (printf "files/%s.yaml" $file) | fromYaml }}
{{- $served := $.Capabilities.APIVersions.Has (printf "%s/v1alpha1/%s" $crd.spec.group $crd.spec.names.kind) }}
{{- $live := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live }}
{{- if or (eq $owner $.Release.Name) (not (or $served $live)) }}
{{- $kept := dict
  "helm.sh/resource-policy" "keep"
  "argocd.argoproj.io/sync-options" "Prune=false,Delete=false"
  "argocd.argoproj.io/compare-options" "IgnoreExtraneous" }}
{{- $_ := set $crd.metadata "annotations" (merge $kept ($crd.metadata.annotations | default dict)) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
